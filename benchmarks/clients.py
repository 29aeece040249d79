"""Clients for Triton's HTTP port, each of which asks again as soon as it has its answer.

Their requests are encoded beforehand, and one thread drives them all. tritonclient takes several times as long over a
small request as the server does, and would leave it no core.
"""

import contextlib
import json
import re
import selectors
import socket
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferResult
from tritonclient.utils import np_to_triton_dtype

_LENGTH = re.compile(rb"(?im)^content-length: *(\d+)")
_JSON_LENGTH = re.compile(rb"(?im)^inference-header-content-length: *(\d+)")


def encoded(model: str, tensors: Mapping[str, np.ndarray]) -> bytes:
    inputs = [
        InferInput(name, [1, *array.shape], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array[None])
        for name, array in tensors.items()
    ]
    body, json_length = InferenceServerClient.generate_request_body(inputs)
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Inference-Header-Content-Length: {json_length or len(body)}\r\n\r\n".encode() + body


class Answer(NamedTuple):
    request: int
    sent: float
    received: float
    head: bytes
    body: bytes

    @property
    def status(self) -> int:
        return int(self.head.split(maxsplit=2)[1])

    @property
    def error(self) -> str:
        return json.loads(self.body)["error"]

    @property
    def result(self) -> InferResult:
        return InferenceServerClient.parse_response_body(
            self.body, header_length=int(_JSON_LENGTH.search(self.head)[1])
        )


def answers(port: int, requests: list[bytes], clients: int) -> Iterator[Answer]:
    """Goes round the requests until it is closed."""
    with contextlib.ExitStack() as stack:
        selector, waiting, asked = stack.enter_context(selectors.DefaultSelector()), {}, 0

        def ask(connection: socket.socket) -> None:
            nonlocal asked
            waiting[connection] = asked % len(requests), time.perf_counter(), bytearray()
            connection.sendall(requests[asked % len(requests)])
            asked += 1

        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ)
            ask(connection)
        while ready := selector.select(60):
            for key, _ in ready:
                number, sent, so_far = waiting[key.fileobj]
                if not (more := key.fileobj.recv(1 << 16)):
                    raise ConnectionError("the server closed a connection")
                so_far += more
                head, is_whole, body = bytes(so_far).partition(b"\r\n\r\n")
                if is_whole and len(body) == int(_LENGTH.search(head)[1]):
                    received = time.perf_counter()
                    ask(key.fileobj)
                    yield Answer(number, sent, received, head, body)
        raise TimeoutError("no answer came for a minute")
