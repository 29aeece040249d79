"""Export TorchRec's DLRM, serve it in Triton Inference Server, and compare the server's scores with the model's.

`make serve` installs the server and runs this.
"""

import json
import logging
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import tritonclient.grpc
import tritonclient.http
from local_triton import HOST, LocalTriton
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import recexport

KEYS, ROWS = ["user", "item", "tags"], 10_000
# torch 2.14 warns of a call that TorchRec makes for each KeyedJaggedTensor.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


def request(samples: int) -> tuple[torch.Tensor, KeyedJaggedTensor]:
    lengths = torch.randint(1, 4, (len(KEYS) * samples,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    return torch.randn(samples, 13), KeyedJaggedTensor(KEYS, ids, lengths=lengths)


def ask(protocol, client, dense: torch.Tensor, kjt: KeyedJaggedTensor) -> np.ndarray:
    """All that a client does. `protocol` is tritonclient.http or tritonclient.grpc."""
    tensors = {
        "dense_features": dense,
        "sparse_features_values": kjt.values(),
        "sparse_features_lengths": kjt.lengths().view(len(KEYS), -1),
    }
    inputs = []
    for name, tensor in tensors.items():
        array = tensor.numpy()[None]  # the first dimension is the request
        inputs.append(
            protocol.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        )
    return client.infer("dlrm", inputs).as_numpy("output")[0]


def compare(model: DLRM, server: LocalTriton) -> None:
    requests = [request(1 + number % 5) for number in range(400)]
    wanted = np.concatenate([model(*each).detach().numpy() for each in requests])
    for protocol, port in ((tritonclient.http, server.http_port), (tritonclient.grpc, server.grpc_port)):

        def one_client(share: range, protocol=protocol, port=port) -> list[np.ndarray]:
            with protocol.InferenceServerClient(f"{HOST}:{port}") as client:
                return [ask(protocol, client, *requests[number]) for number in share]

        with ThreadPoolExecutor(8) as pool:
            shares = pool.map(one_client, [range(first, first + 50) for first in range(0, 400, 50)])
            scores = np.concatenate([each for share in shares for each in share])
        np.testing.assert_allclose(scores, wanted, rtol=1e-4, atol=1e-5)
        print(f"{protocol.__name__}: 400 requests from 8 clients, within {abs(scores - wanted).max():.0e} of eager.")

    (statistics,) = json.loads(server.get("/v2/models/dlrm/stats")[1])["model_stats"]
    print(f"The server answered {statistics['inference_count']} requests in {statistics['execution_count']} calls.")

    dense, kjt = request(2)
    kjt.values()[-1] = ROWS
    with tritonclient.http.InferenceServerClient(f"{HOST}:{server.http_port}") as client:
        try:
            ask(tritonclient.http, client, dense, kjt)
        except InferenceServerException as error:
            print(f"A bad request: {error}")
        else:
            raise SystemExit("A bad request was answered.")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the server is stopped then too
    torch.manual_seed(0)
    tables = [EmbeddingBagConfig(ROWS, 16, name=f"{key}_table", feature_names=[key]) for key in KEYS]
    model = DLRM(EmbeddingBagCollection(tables), 13, [64, 16], [64, 1]).eval()
    with tempfile.TemporaryDirectory() as folder:
        file, repository = Path(folder, "dlrm.pt2"), Path(folder, "models")
        recexport.export(model, request(8)).compile().save(file)
        subprocess.run([sys.executable, "-m", "recexport", "triton", file, repository], check=True)
        with LocalTriton(repository) as server:
            compare(model, server)
    print("The server has stopped.")


if __name__ == "__main__":
    main()
