"""No answer of `recexport predict` depends on --batch, and --group-by says which rows share a call."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from batches import KEYS, ROWS, WIDTH, Requests, kjt_of
from models import Apply, bag_collection, randomized, sequence_collection
from natively import Function
from torch import nn

import recexport
from recexport.cli.main import main

pytestmark = pytest.mark.one_stack
COUNT = 20
X = torch.linspace(-2, 3, COUNT * 2).view(2, COUNT).t().sin() + 1.5


@pytest.fixture
def predict(tmp_path, monkeypatch, capfd):
    """Gives the outputs and what was said, or None and the error. Both must be the same at each --batch."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *options, source="in.jsonl"):
        Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        if source != "in.jsonl":
            pq.write_table(pa.Table.from_pylist(rows), source, row_group_size=4)
        found = []
        for batch in ("1", "7"):
            Path("out.jsonl").unlink(missing_ok=True)
            status = main(["predict", "model.pt2", source, "-o", "out.jsonl", "--batch", batch, *options])
            said = capfd.readouterr().err
            found.append(said.partition("error: ")[2] if status else Path("out.jsonl").read_text())
        assert found[0] == found[1]
        if status:
            assert not Path("out.jsonl").exists()
            return None, found[0]
        return torch.tensor([json.loads(line)["output"] for line in found[0].splitlines()]), said

    return run


def save(function, example=(X,), compiled=True, **options):
    model = function if isinstance(function, nn.Module) else Function(lambda self, *inputs: function(*inputs))
    program = recexport.export(model, example, **options)
    (program.compile() if compiled else program).save("model.pt2")


def rows_of(x, **columns):
    return [{"args_0": row} | {name: cells[at] for name, cells in columns.items()} for at, row in enumerate(x.tolist())]


MIXING = {
    "softmax": (lambda x: x.softmax(0), True),
    "standardized": (lambda x: (x - x.mean(0)) / x.std(0, correction=0), False),
    "by the count": (lambda x: x / x.shape[0], True),
    "ranks": (lambda x: x.argsort(0), True),
    "partly native": (lambda x: torch.special.airy_ai(x).cumsum(0), True),
    "with noise": (lambda x: (x + torch.rand_like(x)).softmax(0), False),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_samples_is_refused(predict, name):
    function, compiled = MIXING[name]
    save(function, compiled=compiled)
    for x in (X, X[:1]):
        scores, error = predict(rows_of(x))
        assert scores is None and "mixes samples" in error and "--group-by COLUMN" in error
    assert name != "softmax" or "softmax may mix samples Where:" in error


@pytest.mark.parametrize(("function", "compiled"), [(torch.sigmoid, False), (torch.special.airy_ai, True)])
def test_independence_is_proven_for_a_file_that_needs_torch(predict, function, compiled):
    save(function, compiled=compiled)
    scores, said = predict(rows_of(X))
    torch.testing.assert_close(scores, function(X))
    assert "alone" not in said


def _to_the_longest(self, dense, kjt):
    """An empty history attends to padding, if there is any."""
    history = self.sparse(kjt)["item"]
    tokens = history.to_padded_dense() + 1
    is_padding = torch.arange(tokens.shape[1]) >= history.lengths()[:, None]
    return (tokens.sum(2).masked_fill(is_padding, -1e9).softmax(1)[..., None] * tokens).sum(1)


def _split(self, dense, kjt):
    return torch.cat([dense, self.sparse(kjt.permute([2, 0, 1]).split([2, 1])[0]).values()], 1)


def bags_of(rows):
    weights = {key: [row[f"{key}.weights"] for row in rows] for key in KEYS} if "item.weights" in rows[0] else None
    bags = {key: [row[key] for row in rows] for key in KEYS}
    return torch.tensor([row["dense"] for row in rows]), kjt_of(bags, weights=weights)


def jagged_rows(weighted=False):
    bags = [
        {key: [(at + n) % ROWS for n in range((at + step) % 4)] for step, key in enumerate(KEYS)} for at in range(9)
    ]
    weights = [{f"{key}.weights": [id / 7 for id in bag] for key, bag in row.items() if weighted} for row in bags]
    return [row | shares | {"dense": [at / 3] * WIDTH} for at, (row, shares) in enumerate(zip(bags, weights))]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_model_without_a_proof_is_scored_row_by_row(predict, weighted):
    sparse = bag_collection(True, keys=["tags", "user"]) if weighted else sequence_collection()
    model, rows = randomized(Apply(_split if weighted else _to_the_longest, sparse=sparse)), jagged_rows(weighted)
    save(model, Requests(weighted=weighted).example())
    scores, said = predict(rows, source="in.parquet")
    torch.testing.assert_close(scores, torch.cat([model(*bags_of([row])) for row in rows]))
    assert "Each row is scored alone" in said
    rows[6]["user"][0] = rows[6]["item"][0] = ROWS
    assert predict(rows)[1].startswith("in.jsonl, line 7, column ")


def test_an_empty_history_gets_padding_but_never_another_rows_token(predict):
    def largest(self, dense, kjt):
        history = self.sparse(kjt)["item"]
        return history.to_padded_dense(padding_value=-9.0).amax(1)

    def last(self, dense, kjt):
        history = self.sparse(kjt)["item"]
        return history.values()[history.offsets()[1:] - 1]

    rows = jagged_rows()
    save(model := randomized(Apply(largest, sparse=sequence_collection())), Requests().example())
    torch.testing.assert_close(predict(rows)[0], model(*bags_of(rows)))
    save(randomized(Apply(last, sparse=sequence_collection())), Requests().example())
    assert rows[3]["item"] == [] and predict(rows)[1].startswith("in.jsonl, line 4: ")


def test_counts_of_ids_that_agree_only_in_sum_are_refused(predict):
    def paired(self, dense, kjt):
        found = self.sparse(kjt)
        tokens = found["item"].values() * found["tags"].values()
        return torch.ops.fbgemm.jagged_to_padded_dense(tokens, [found["item"].offsets()], [4]).sum(1)

    model = randomized(Apply(paired, sparse=sequence_collection()))
    rows = [row | {"tags": row["item"][::-1]} for row in jagged_rows()]
    save(model, bags_of(rows))
    torch.testing.assert_close(predict(rows)[0], model(*bags_of(rows)))
    rows[1]["tags"], rows[2]["tags"] = rows[2]["tags"], rows[1]["tags"]
    assert predict(rows)[1].startswith("in.jsonl, line 2")


@pytest.mark.parametrize("source", ["in.jsonl", "in.parquet"])
def test_each_group_is_one_call(predict, source):
    save(lambda x: x.softmax(0))
    sizes = [3, 1, 10, 6]
    query = [key for key, size in zip("zbya", sizes) for _ in range(size)]

    def grouped(*options, **columns):
        return predict(rows_of(X, **columns), "--group-by", "query", *options, source=source)

    torch.testing.assert_close(grouped(query=query)[0], torch.cat([x.softmax(0) for x in X.split(sizes)]))
    by_both = grouped("--group-by", "day", query=[7, 7.0] * 10, day=[at // 5 for at in range(COUNT)])[0]
    torch.testing.assert_close(by_both, X.view(4, 5, 2).softmax(1).view(COUNT, 2))
    unit = "line" if source == "in.jsonl" else "row"
    assert f"{unit} 20: group 'b' began at {unit} 4" in grouped(query=[*query[:-1], "b"])[1]
    assert f"{unit} 20, column 'query': it is null" in grouped(query=[*query[:-1], None])[1]
    assert "query" in grouped()[1]


def test_a_group_is_never_cut_or_filled_to_suit_the_model(predict):
    save(lambda x: x.softmax(0), (X[:4],), dynamic_shapes=[[{0: torch.export.Dim("batch", min=3, max=10)}]])
    assert "mixes samples" in predict(rows_of(X))[1]
    for first, where in ((2, "lines 1 to 2"), (9, "lines 10 to 20")):
        query = [at < first for at in range(COUNT)]
        assert f"{where}, which are one group" in predict(rows_of(X, query=query), "--group-by", "query")[1]


def test_a_column_that_names_a_fixed_argument(predict):
    save(lambda x, mask: x * 2, (X, None))
    rows = rows_of(X)
    rows[3]["args_1"] = None
    torch.testing.assert_close(predict(rows)[0], X * 2)
    rows[12]["args_1"] = [1, 0]
    assert predict(rows)[1].startswith("in.jsonl, line 13, column 'args_1': args_1 was None at export")
    rows = rows_of(X, args_1=range(COUNT))
    assert "as --ignore does" in predict(rows, "--keep", "args_1", source="in.parquet")[1]
    torch.testing.assert_close(predict(rows, "--keep", "args_1", "--ignore", "args_1")[0], X * 2)
    assert "is one of the model's inputs" in predict(rows, "--ignore", "args_0")[1]
