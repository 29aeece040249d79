"""Addresses past 32 bits. Only the rows that are read are ever written, so the CPU gives the table no memory."""

import pytest
import torch
from kernels import DEVICE, on_kernels  # noqa: F401

from recexport.ops.gpu.descriptor import Descriptor, Read
from recexport.ops.tables.formats import INT8
from recexport.ops.tables.layout import Shard, Table

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("on_kernels")]


def test_rows_beyond_4_gib():
    from recexport.ops.gpu.bags import scan
    from recexport.ops.gpu.lookups import gather, pool

    dim, pitch = 12, INT8.row_bytes(12)
    rows = 2**32 // pitch + 5
    ids, stored = torch.tensor([rows - 1, rows // 2, 0], dtype=torch.int32), INT8.encode(torch.randn(3, dim))
    weights = {"table": torch.empty(rows, pitch, dtype=torch.uint8, device=DEVICE)}
    for row, content in zip(ids.tolist(), stored):
        weights["table"][row] = content
    table = Table("table", rows, dim, INT8.name, (Shard(0, rows, dim, pitch),))
    described = Descriptor([[Read(("table",), table, 0, "sum", False)]], [], weights)
    ids, pieces = ids.to(DEVICE), described.numbers(weights).to(DEVICE)
    index, word = scan(torch.ones(1, 3, dtype=torch.int32, device=DEVICE), None, None, 3)
    given = word, pieces, list(described.variant), 3 * dim, torch.float32, ids
    for found, word in (gather(*given), pool(*given, index, None, 3, None)):
        torch.testing.assert_close(found.view(3, dim).cpu(), INT8.decode(stored, dim))
        assert not word
