"""A table for each field, however the model spells it, is one lookup on every portable route."""

import pytest
import torch
from artifacts import assert_agrees, assert_refuses_bad_requests, open_onnx, open_torchscript
from batches import KEYS, ROWS, WIDTH, Requests
from models import Apply, Case
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig

import recexport
from recexport.ops.lookup import LOOKUPS

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]
aten = torch.ops.aten
SIZES, DIM = (5, 9, 4, 7), 8
FIELDS = range(len(SIZES))


def columns(batch):
    return (torch.stack([torch.randint(rows, (batch,)) for rows in SIZES], 1),)


def vectors(batch):
    return ([torch.randint(rows, (batch,), dtype=torch.int32) for rows in SIZES],)


def matrices(batch):
    return ([torch.randint(rows, (batch, 3)) for rows in SIZES],)


def jagged(batch):
    lengths = [torch.randint(4, (batch,)) + (torch.arange(batch) == 0) * (2 + field) for field in FIELDS]
    ids = [torch.randint(rows, (int(own.sum()),)) for rows, own in zip(SIZES, lengths)]
    return ids, [own.cumsum(0) - own for own in lengths]


def closed(batch):
    ids, offsets = jagged(batch)
    return ids, [torch.cat([own, torch.tensor([len(some)])]) for some, own in zip(ids, offsets)]


def weighted(batch):
    ids, offsets = jagged(batch)
    return ids, offsets, [torch.rand(len(some)) for some in ids]


def rows(**options):
    return lambda size: nn.Embedding(size, DIM, **options)


def bags(mode="sum", **options):
    return lambda size: nn.EmbeddingBag(size, DIM, mode=mode, **options)


def each(tables, *inputs):
    return torch.cat([table(*own) for table, *own in zip(tables, *inputs)], 1)


SPELLINGS = {
    "columns": (rows(), columns, lambda ts, x: torch.cat([t(x[:, at]) for at, t in enumerate(ts)], 1)),
    "slices": (rows(), columns, lambda ts, x: torch.cat([t(x[:, at : at + 1]) for at, t in enumerate(ts)], 1)),
    "unbound": (rows(), columns, lambda ts, x: torch.stack([t(own) for t, own in zip(ts, x.unbind(1))], 1)),
    "transposed": (rows(), columns, lambda ts, x: each(ts, x.t())),
    "backwards": (rows(), columns, lambda ts, x: torch.cat([ts[at](x[:, at]) for at in reversed(FIELDS)], 1)),
    "used one by one": (rows(), columns, lambda ts, x: sum(t(x[:, at]).tanh() for at, t in enumerate(ts))),
    "a padding row": (rows(padding_idx=1), columns, lambda ts, x: each(ts, x.unbind(1))),
    "separate inputs": (rows(), vectors, each),
    "bags of a matrix": (bags(), matrices, each),
    "bags of a column": (bags("mean"), columns, lambda ts, x: each(ts, x.split(1, 1))),
    "offsets": (bags(), jagged, each),
    "means": (bags("mean"), jagged, each),
    "maxima": (bags("max"), jagged, each),
    "last offsets": (bags(include_last_offset=True), closed, each),
    "weights": (bags(), weighted, each),
}


class Fields(nn.Module):
    def __init__(self, table, function):
        super().__init__()
        self.tables, self.function = nn.ModuleDict({f"f{at}": table(SIZES[at]) for at in FIELDS}), function
        for own in self.tables.values():
            nn.init.normal_(own.weight)

    def forward(self, *inputs):
        return self.function(list(self.tables.values()), *inputs)


def exported(name, **options):
    torch.manual_seed(0)
    table, draw, function = SPELLINGS[name]
    model = Fields(table, function).eval()
    return model, recexport.export(model, draw(6), **options), draw


def with_id(inputs, number):
    """The first field's first id is replaced."""
    (inputs[0] if isinstance(inputs[0], torch.Tensor) else inputs[0][0]).view(-1)[0] = number
    return inputs


def reads_of_tables(portable):
    (table,) = (node for node in portable._graph.placeholders if node.meta.get("weight") == f"stacked_fp32x{DIM}")
    return len(table.users)


@pytest.mark.parametrize("name", SPELLINGS)
@torch.no_grad()
def test_one_lookup_in_a_portable_graph(name):
    model, program, draw = exported(name)
    portable = program.portable()
    assert reads_of_tables(portable) == 1
    for batch in (1, 2, 13):
        inputs = draw(batch)
        torch.testing.assert_close(portable(*inputs), model(*inputs))
    for number in (-1, SIZES[0]):  # the second is a row of the next table
        with pytest.raises(recexport.InputError):
            portable(*with_id(draw(3), number))


@pytest.mark.parametrize("name", ["columns", "a padding row", "separate inputs", "offsets", "weights"])
@torch.no_grad()
def test_one_lookup_in_the_sparse_half(name):
    model, program, draw = exported(name)
    sparse, dense = program.split()
    assert sum(node.target in LOOKUPS for node in sparse.graph.nodes) == 1
    inputs = draw(5)
    torch.testing.assert_close(dense.module()(*sparse.module()(*program.flatten(*inputs)))[0], model(*inputs))
    with pytest.raises(recexport.InputError, match="f0"):
        sparse.module()(*program.flatten(*with_id(inputs, SIZES[0])))


@pytest.mark.parametrize("name", ["columns", "weights"])
@pytest.mark.parametrize(("save", "opened"), [("save_onnx", open_onnx), ("save_torchscript", open_torchscript)])
@torch.no_grad()
def test_files_keep_the_tables_apart(name, save, opened, tmp_path):
    model, program, draw = exported(name)
    getattr(program, save)(tmp_path / "model")
    run, inputs = opened(tmp_path / "model")[0], draw(5)
    torch.testing.assert_close(run(*program.flatten(*inputs))[0], model(*inputs))
    with pytest.raises(Exception, match="outside its table"):
        run(*program.flatten(*with_id(inputs, SIZES[0])))


@pytest.mark.parametrize("name", ["columns", "offsets"])
def test_a_skipped_id_reads_no_other_table(name):
    _, program, draw = exported(name, on_bad_id="skip")
    inputs = with_id(draw(3), SIZES[0])
    torch.testing.assert_close(program.portable()(*inputs), program(*inputs))


def test_a_bag_cannot_take_the_ids_of_the_next_table():
    _, program, _ = exported("last offsets")
    ids = [torch.zeros(4, dtype=torch.int64)] * len(SIZES)
    offsets = [torch.tensor([0, 2, end]) for end in (5, 3, 4, 4)]
    with pytest.raises(recexport.InputError, match="add up"):
        program.portable()(ids, offsets)


@torch.no_grad()
def test_stacked_tables_can_be_replaced():
    model, program, draw = exported("backwards")
    portable, inputs = program.portable(), draw(4)
    portable.update(weights={f"stacked_fp32x{DIM}": portable.weights()[f"stacked_fp32x{DIM}"] * 2})
    torch.testing.assert_close(portable(*inputs), model(*inputs) * 2)


def test_ids_that_come_from_a_lookup_are_read_after_it():
    def chained(tables, x):
        found = [table(x[:, at]) for at, table in enumerate(tables[:3])]
        return torch.cat([*found, tables[3]((found[0][:, 0] > 0).long())], 1)

    model, inputs = Fields(rows(), chained).eval(), columns(5)
    portable = recexport.export(model, inputs).portable()
    assert reads_of_tables(portable) == 2
    torch.testing.assert_close(portable(*inputs), model(*inputs))


def mixed_widths(forward):
    tables = [EmbeddingBagConfig(ROWS, dim, name=key, feature_names=[key]) for key, dim in zip(KEYS, (32, 48, 32))]
    return Case(lambda: Apply(forward, sparse=EmbeddingBagCollection(tables), head=nn.Linear(WIDTH + 112, 3)))


def scores(self, dense, kjt):
    return self.head(torch.cat([dense, self.sparse(kjt).values()], 1))


def test_a_layer_reads_groups_of_features_where_they_are():
    case = mixed_widths(scores)
    portable = case.export(model := case.build()).portable()
    assert len(list(portable._graph.calls(aten.linear.default))) == 3
    case.check(portable, model)
    with torch.no_grad():
        portable.update(weights={"head.weight": model.head.weight.normal_()})
    case.check(portable, model)


def test_columns_keep_their_order_for_any_other_reader():
    def both(self, dense, kjt):
        pooled = self.sparse(kjt).values()
        return self.head(torch.cat([dense, pooled], 1)), pooled

    case = mixed_widths(both)
    case.check(case.export(model := case.build()).portable(), model)


@pytest.mark.parametrize("vbe", [False, True])
@pytest.mark.parametrize("padding", [0.0, -2.0])
def test_padded_features_side_by_side_are_one_gather(vbe, padding, tmp_path):
    def padded(self, dense, kjt):
        found = self.sparse(kjt)
        return torch.cat([found[key].to_padded_dense(3, padding) for key in reversed(KEYS)], 2) + dense[:, :1, None]

    tables = [EmbeddingConfig(ROWS + at % 2, DIM, name=key, feature_names=[key]) for at, key in enumerate(KEYS)]
    case = Case(
        lambda: Apply(padded, sparse=EmbeddingCollection(tables)),
        Requests(vbe=vbe),
        {"expand_sequences": vbe},
        expand=vbe,
    )
    program = case.export(model := case.build())
    assert reads_of_tables(program.portable()) == 1 + vbe  # the keys of a user are read once for each
    case.check(program.portable(), model)
    program.save_onnx(tmp_path / "model.onnx")
    run, schema = open_onnx(tmp_path / "model.onnx")
    assert_agrees(run, program, model, case)
    assert_refuses_bad_requests(run, program.flatten(*case.requests.example()), schema)
