"""Serve a saved program over HTTP with FastAPI, on this machine only. The server has no model code.

    python samples/two_ranks.py model.pt2
    python samples/serve_http.py model.pt2 &
    curl --retry 9 --retry-connrefused http://127.0.0.1:8000/predict -H 'Content-Type: application/json' \\
        -d '{"dense_features": [[0.5, 0, 1, 2]], "user": [7], "item": [[3, 41]]}'
    curl http://127.0.0.1:8000/predict -H 'Content-Type: application/json' \\
        -d '{"dense": [[0.5, 0, 1, 2]], "sparse": {"user": [[7]], "item": [[3, 41]]}}'

The first request is by column, fits any program, and gets each output by name. The second fits a program that takes a
dense tensor and a KeyedJaggedTensor, and gets the first output as "scores". A malformed request gets a 400.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse

import recexport
from recexport.ops.native.library import usable_cpus


def open_model(path, threads=None):
    """Both ways map the file, so workers share one copy of the tables."""
    try:
        return recexport.Predictor(path, threads)
    except recexport.ExportError:  # it is not wholly native, and needs torch
        return recexport.load(path)


def finite(text):
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def parsed(body):
    try:
        request = json.loads(body.decode("utf-8-sig"), parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(request, dict):
        raise HTTPException(400, "the body must be a JSON object, with a key for each column")
    return request


def make_app():
    """Each worker calls this."""
    model = open_model(os.environ["SERVE_PROGRAM"], int(os.environ["SERVE_THREADS"]))
    dense_name = next((port["name"] for port in model.schema["inputs"] if port["role"] == "tensor"), "dense")
    app = FastAPI(openapi_url=None)

    def answer(body):
        request = parsed(body)
        if is_nested := "dense" in request and isinstance(request.get("sparse"), dict):
            request = request["sparse"] | {dense_name: request["dense"]}
        try:
            outputs = model.predict(request)
        except recexport.InputError as error:
            raise HTTPException(400, str(error)) from None
        if is_nested:
            outputs = {"scores": next(iter(outputs.values()))}
        if not all(np.isfinite(array).all() for array in outputs.values()):
            raise HTTPException(400, "this request's scores are not finite, and JSON cannot hold them")
        return JSONResponse({name: array.tolist() for name, array in outputs.items()})

    @app.post("/predict")
    async def predict(request: Request):
        body = await request.body()
        if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(400, "the Content-Type must be application/json")
        return await run_in_threadpool(answer, body)

    @app.get("/health")
    async def health():
        return PlainTextResponse("ok")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="a .pt2 that recexport saved")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1, help="processes, which share the CPUs")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        open_model(options.program)  # or else each worker would fail, and be started again
    except (OSError, recexport.ExportError) as error:
        sys.exit(f"error: {error}")
    threads = max(1, usable_cpus() // options.workers)
    os.environ.update(SERVE_PROGRAM=options.program, SERVE_THREADS=str(threads))
    uvicorn.run(
        f"{Path(__file__).stem}:make_app",
        factory=True,
        host="127.0.0.1",
        port=options.port,
        workers=options.workers,
        timeout_graceful_shutdown=5,  # so that a stalled client cannot keep a worker alive after SIGTERM
    )
