"""Each kernel compiles for an A100 and an H100, and reads and writes rows with wide instructions where it can."""

import os

import pytest
import torch
from sequences import Sequences

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.ir.nodes import value
from recexport.ops import fused
from recexport.ops.gpu.descriptor import Descriptor, Read
from recexport.ops.tables.formats import FORMATS
from recexport.ops.tables.layout import Shard, Table

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="it compiles nothing")]
each_gpu = pytest.mark.parametrize("capability", [80, 90])
kernels = torch.ops.recexport_gpu
WORD, LONGS, LENGTHS = torch.zeros(1, dtype=torch.int32), torch.zeros(4).long(), torch.zeros(2, 2).long()
SHARED_BYTES = 64 << 10  # what any GPU since Turing gives a program


def build(capability, operator, *arguments):
    from cubins import compiled_for, launched

    import recexport.ops.gpu.lookups  # noqa: F401

    (source,) = launched(getattr(kernels, operator), *arguments)
    kernel = compiled_for(capability, source)
    assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES
    return kernel.asm["ptx"]


def lookup(formats, dim, dtype=torch.float32):
    tables = [Table("t", 1, dim, name, (Shard(0, 1, dim, FORMATS[name].row_bytes(dim)),)) for name in formats]
    described = Descriptor([[Read(("t",), table, 0, "sum", False) for table in tables]], [], {"t": WORD.byte()})
    return WORD, LONGS, list(described.variant), 4, dtype, LONGS, LONGS


@each_gpu
def test_the_scan_and_its_readers(capability):
    build(capability, "scan", LENGTHS.int(), None, None, 4)
    build(capability, "scan", LONGS, LONGS[:2].int(), LENGTHS, 4)
    build(capability, "lengths", WORD, LONGS, LENGTHS, 1, 2, torch.int32)
    build(capability, "count_ids", LONGS, 2)


def test_sizes_of_1():
    one = LONGS[:1]
    build(90, "scan", one, one, one[None], 1)
    build(90, "lengths", WORD, LONGS, one[None], 0, 1, torch.int64)
    build(90, "pool", *lookup(["fp32"], 4), one[None], 1, torch.zeros(5))
    build(90, "pad", *lookup(["fp32"], 4), None, 1, None, 0)
    build(90, "gather", *lookup(["fp32"], 4)[:-2], one)


@each_gpu
def test_every_format(capability):
    build(capability, "pool", *lookup(FORMATS, 4, torch.float64), LENGTHS, 2, LONGS.half())
    build(capability, "pad", *lookup(FORMATS.keys() - {"fp64"}, 64), None, 2, 50, 0)
    build(capability, "pad", *lookup(["int8"], 5), LENGTHS, 2, None, 0)
    build(capability, "gather", *lookup(["int4"], 16), LONGS)


@each_gpu
@pytest.mark.parametrize("format", ["fp32", "fp16"])
def test_aligned_rows_move_16_bytes_at_a_time(capability, format):
    for operator, rest in (("pool", (None, 2, None)), ("gather", (LONGS,))):
        code = build(capability, operator, *lookup([format], 64), *rest)
        assert "ld.global.v4" in code and "st.global.v4" in code


@each_gpu
@pytest.mark.parametrize("layer", ["filled_causal", "masked_after", "time_buckets"])
def test_attention_uses_the_tensor_cores(capability, layer):
    from recexport.backends.aoti.gpu.attention import as_kernel
    from recexport.ops.gpu.formulas import MOST_DEPTH

    model = Sequences("constant", [layer], "mean")
    fuse(graph := recexport.export(model, model.batch([4, 2, 7]))._graph.copy(), {})
    (node,) = graph.calls(fused.attention)
    as_kernel(node, "fp32")

    def example(node):
        fake = value(node)
        sizes = [size if isinstance(size, int) else 2 for size in getattr(fake, "shape", ())]
        return torch.zeros(sizes, dtype=fake.dtype) if torch.is_tensor(fake) else 2

    given = list(torch.fx.node.map_arg(node.args, example))
    given[0] = given[2] = given[4] = torch.zeros(2, 2, MOST_DEPTH if layer == "filled_causal" else 16)
    assert "mma" in build(capability, "attention", *given)
