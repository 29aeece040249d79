"""Serve a saved program over HTTP with LitServe, on this machine only. The server has no model code.

    python samples/two_ranks.py model.pt2
    python samples/serve_http.py model.pt2 &
    curl http://127.0.0.1:8000/predict -H 'Content-Type: application/json' \\
        -d '{"dense": [[0.5, 0, 1, 2]], "sparse": {"user": [[7]], "item": [[3, 41]]}}'

It fits any program that takes a dense tensor and a KeyedJaggedTensor, and returns one tensor.
"""

import argparse

import litserve
import torch
from fastapi import HTTPException
from torchrec import KeyedJaggedTensor

import recexport


def arguments_of(request):
    """`sparse` has, for each feature, a list of ids for each row of `dense`."""
    dense, sparse = torch.tensor(request["dense"], dtype=torch.float32), dict(request["sparse"])
    if any(len(rows) != len(dense) for rows in sparse.values()):
        raise ValueError("each feature needs a list of ids for each row of dense")
    ids = [id for rows in sparse.values() for bag in rows for id in bag]
    if any(type(id) is not int for id in ids):
        raise ValueError("ids must be integers")
    lengths = torch.tensor([len(bag) for rows in sparse.values() for bag in rows], dtype=torch.int64)
    return dense, KeyedJaggedTensor(list(sparse), torch.tensor(ids, dtype=torch.int64), lengths=lengths)


class Scorer(litserve.LitAPI):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def setup(self, device):
        self.program = recexport.load(self.path)  # it maps the file, so workers share one copy of the tables

    def decode_request(self, request):
        try:
            return arguments_of(request)
        except (KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise HTTPException(400, f"malformed request: {type(error).__name__}: {error}") from None

    def predict(self, arguments):
        try:
            return self.program(*arguments)
        except recexport.InputError as error:
            raise HTTPException(400, str(error)) from None

    def encode_response(self, scores):
        if not scores.isfinite().all():
            raise HTTPException(400, "this request's scores are not finite, and JSON cannot hold them")
        return {"scores": scores.tolist()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="a .pt2 that recexport saved")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    server = litserve.LitServer(Scorer(options.program), accelerator="cpu", workers_per_device=options.workers)
    server.run(host="127.0.0.1", port=options.port, generate_client_file=False)
