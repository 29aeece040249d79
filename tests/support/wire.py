"""Tensors as the programs in tests/ops/native read and write them. As a script, it writes the fuzzer's seeds."""

import io
import math
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

from recexport.files.archive import bytes_of
from recexport.ops.native.library import DTYPES, TENSOR
from recexport.ops.native.tensors import packed_weight


def dumped(tensors):
    return b"".join(bytes(8) + packed_weight(tensor)[8:] + bytes(bytes_of(tensor)) for tensor in tensors)


def parsed(wire):
    stream = io.BytesIO(wire)
    while header := stream.read(TENSOR.size):
        _, code, rank, *shape = TENSOR.unpack(header)
        dtype = getattr(torch, DTYPES[code])
        content = bytearray(stream.read(math.prod(shape[:rank]) * dtype.itemsize))
        yield (torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)).view(shape[:rank])


def replayed(command, program):
    """A function of the flat inputs, which `command` answers from the program's file."""
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115, as it lasts as long as the function
    program.save(file.name)

    def run(*inputs):
        done = subprocess.run(
            [*command, file.name, str(torch.get_num_threads())], input=dumped(inputs), capture_output=True
        )
        if done.returncode:
            what = (
                "the kernels refused the batch" if done.returncode == 1 else f"{command} ended with {done.returncode}"
            )
            raise ValueError(f"{what}: {done.stderr.decode(errors='replace')}")
        return list(parsed(done.stdout))

    return run


def without_graph(path):
    """A file with only the records that the C library reads."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(small := io.BytesIO(), "w") as target:
        for name in source.namelist():
            if "recexport" in name or "/weight_" in name:
                target.writestr(name, source.read(name))
    return small.getvalue()


def write_seeds(folder):
    from models import PLANS

    folder.mkdir(parents=True, exist_ok=True)
    for name, case in PLANS.items():
        program = case.export(case.build())
        program.compile(precision={"dcn": "int8", "deepfm": "bf16"}.get(name, "fp32")).save(path := folder / name)
        request = dumped(program.flatten(*case.requests.draw(3)))
        path.write_bytes(struct.pack("<I", len(request)) + request + without_graph(path))


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
