"""Prefetches rows with GatherElements, which has many reads in flight, since ONNX Runtime's Gather has only one."""

from recexport.backends.onnx.builder import OnnxOps, Value

LEAST_TABLE_BYTES = 2**24  # a smaller table stays in the cache
_LEAST_DIM = 8  # GatherElements takes as many ids at a time as the table has columns


def gather_rows(op: OnnxOps, table: Value, ids: Value, shape: Value) -> Value:
    """`table[ids.view(shape)]`, for flat ids. One element of each row is read beforehand, and dropped."""
    rows, dim = table.shape
    if isinstance(rows, int) and dim >= _LEAST_DIM and rows * dim * table.dtype.itemsize >= LEAST_TABLE_BYTES:
        blocks = op.Shape(ids) / dim
        touched = op.GatherElements(table, op.reshape(op.Slice(ids, [0], blocks * dim), [blocks, dim]))
        shape = shape + op.Min(op.Size(touched), 0)  # adds 0, but makes the Gather wait for the prefetch
    return op.Gather(table, op.reshape(ids, shape))
