"""Requests through the C library's recexport_run_many, beside the same ones alone."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

import numpy as np

import recexport
from recexport.ops.native.arrays import packed_input
from recexport.ops.native.library import NUMPY_TYPES, TENSOR, error_of, library


def together(predictor, requests, threads=1):
    """For each flat request, its outputs or its error's message, and how many requests its call had."""
    schema, answers = predictor.schema, {}
    ports = schema["inputs"]
    packed = [packed_input(request[port["name"]], port["dtype"]) for request in requests for port in ports]

    def copied(address):
        data, dtype, rank, *shape = TENSOR.unpack(ctypes.string_at(address, TENSOR.size))
        array = np.empty(shape[:rank], NUMPY_TYPES[dtype])
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
        return array

    @ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    def answer(context, number, count, status, outputs):
        names = [port["name"] for port in schema["outputs"]]
        found = (
            str(error_of(status)) if status else {n: copied(outputs + at * TENSOR.size) for at, n in enumerate(names)}
        )
        answers.setdefault(number, []).append((found, count))

    inputs, address = b"".join(bytes for bytes, _ in packed), c_void_p(predictor._handle.address)
    counts = c_size_t(len(ports)), c_size_t(len(requests))
    assert library().recexport_run_many(address, inputs, *counts, threads, answer, None) == 0
    assert [len(answers[number]) for number in range(len(requests))] == [1] * len(requests)
    return [answers[number][0] for number in range(len(requests))]


def alone(predictor, request):
    try:
        return predictor.predict(request)
    except recexport.InputError:  # in the library's own words
        ((message, _),) = together(predictor, [request])
        assert isinstance(message, str)
        return message


def assert_as_alone(predictor, requests, threads=1):
    """To the last bit, and to the word. Returns the size of each request's call."""
    answers = together(predictor, requests, threads)
    np.testing.assert_equal([found for found, _ in answers], [alone(predictor, request) for request in requests])
    return [count for _, count in answers]


def flat_request(program, *batch):
    return {
        port["name"]: tensor.numpy().copy() for port, tensor in zip(program.schema["inputs"], program.flatten(*batch))
    }
