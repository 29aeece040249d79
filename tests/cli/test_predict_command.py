"""`recexport predict`."""

import datetime
import decimal
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from batches import KEYS, ROWS, WIDTH, kjt_of
from models import MODELS

import recexport
from recexport.cli import scoring
from recexport.cli.main import main

COUNT = 50


def samples():
    return [
        {
            "id": 2**60 + at,
            "dense_features": [float(at % 7 - column) for column in range(WIDTH)],
            "user": [at % ROWS],
            "item": [(at + step) % ROWS for step in range(at % 4)],
            "tags": [at % ROWS] * (at > 20),
        }
        for at in range(COUNT)
    ]


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def save(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=7)
    else:
        Path(name).write_text(lines(rows))


def read(name):
    if name.lower().endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model, rows = tmp_path_factory.mktemp("predict"), MODELS["dlrm"].build(), samples()
    program = MODELS["dlrm"].export(model)
    program.save(folder / "program.pt2")
    program.compile().save(folder / "model.pt2")
    dense = torch.tensor([row["dense_features"] for row in rows])
    return folder, model(dense, kjt_of({key: [row[key] for row in rows] for key in KEYS}))[:, 0].tolist()


@pytest.fixture
def scores(exported):
    return pytest.approx(exported[1], rel=1e-4, abs=1e-4)


@pytest.fixture
def predict(exported, tmp_path, monkeypatch, capfd):
    """Gives the rows that were written, or the error after checking that no file has come or gone."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, model=exported[0] / "model.pt2"):
        before = sorted(os.listdir())
        output = [] if " -o " in line else ["-o", f"out{Path(line.split()[0]).suffix}"]
        found = main(["predict", str(model), "--batch", "8", "--json", *line.split(), *output])
        out, err = capfd.readouterr()
        assert found == status, err
        if status:
            assert sorted(os.listdir()) == before
            return err.partition("recexport: error: ")[2]
        report = json.loads(out)
        rows = read(report["path"])
        assert "Scoring" in err and report["rows"] == len(rows)
        return rows

    return run


def column(rows, name="output"):
    return [row[name] for row in rows]


@pytest.mark.parametrize("source", ["in.jsonl", "in.parquet"])
@pytest.mark.parametrize("target", ["out.ndjson", "OUT.PARQUET"])
def test_each_kind_is_scored_into_each(predict, scores, source, target):
    save(source, samples())
    rows = predict(f"{source} -o {target} --keep id tags")
    assert list(rows[0]) == ["id", "tags", "output"] and column(rows) == scores
    assert [column(rows, name) for name in ("id", "tags")] == [column(samples(), name) for name in ("id", "tags")]


def test_a_file_that_needs_torch(predict, exported, scores):
    save("in.jsonl", samples())
    assert column(predict("in.jsonl", model=exported[0] / "program.pt2")) == scores


def test_nothing_is_written_beside_the_requests_unasked(predict, exported, scores, capfd):
    os.mkdir("parts")
    save("parts/0.parquet", samples())
    os.utime("parts", (0, 0))  # a file that came and went would change this
    with pytest.raises(SystemExit, match="2"):
        main(["predict", str(exported[0] / "model.pt2"), "parts/0.parquet"])
    assert "--output" in capfd.readouterr().err
    assert "outside that folder" in predict("parts -o out.parquet", 1)
    assert column(predict("parts/0.parquet -o out.parquet --group-by id")) == scores
    assert os.stat("parts").st_mtime == 0


def test_the_output_never_goes_over_the_requests(predict, exported):
    save("in.jsonl", samples())
    os.symlink(exported[0] / "model.pt2", "link.jsonl")
    assert "would replace the requests" in predict("in.jsonl -o ./in.jsonl", 1)
    assert "would replace the model" in predict("in.jsonl -o link.jsonl", 1)
    assert "must end in .parquet" in predict("in.jsonl -o out.csv", 1)
    assert "gone.jsonl: No such file" in predict("gone.jsonl", 1)
    os.mkdir("parts.parquet")
    assert "run it on each part" in predict("parts.parquet", 1)


def loosely(at, row):
    """The same sample, with single ids, nulls, integers for floats, and extra columns."""
    row = {name: (cell[0] if cell else None) if name in KEYS and len(cell) < 2 else cell for name, cell in row.items()}
    row["dense_features"] = list(map(int if at < 30 else float, row["dense_features"]))
    return row | {"note": [1, "é", None, {"a": [math.nan]}][at % 4], f"only_{at}": 2**80}


@pytest.mark.parametrize("batch", [1, 8, 1000])
def test_json_lines_as_people_save_them(predict, scores, batch):
    text = lines(loosely(at, row) for at, row in enumerate(samples()))
    Path("in.JSONL").write_bytes(("\n" + text.replace("\n", "\r\n \r\n").rstrip()).encode("utf-8-sig"))
    assert column(predict(f"in.JSONL --batch {batch}")) == scores


@pytest.mark.parametrize("tags", [pa.int8(), pa.float64(), "dictionary"])
def test_parquet_as_people_save_it(predict, scores, tags):
    table = pa.Table.from_pylist(samples())
    single = pa.array([bag[0] if bag else None for bag in column(samples(), "tags")])
    columns = {
        "tags": single.dictionary_encode() if tags == "dictionary" else single.cast(tags),
        "dense_features": table["dense_features"].cast(pa.list_(pa.float32(), WIDTH)),
        "item": table["item"].cast(pa.large_list(pa.uint16())),
        "user": table["user"],
        "city": pa.array(map(str, range(COUNT))).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=3)
    rows = predict("in.parquet --keep city")
    assert column(rows) == scores and column(rows, "city") == list(map(str, range(COUNT)))


def test_an_empty_file(predict):
    Path("in.jsonl").touch()
    Path("cut.parquet").touch()
    pq.write_table(pa.Table.from_pylist(samples())[:0], "in.parquet")
    assert predict("in.parquet") == predict("in.jsonl") == predict("in.jsonl -o out.parquet --keep id") == []
    assert pq.read_schema("out.parquet").names == ["id", "output"]
    assert "cut.parquet cannot be read as Parquet" in predict("cut.parquet", 1)


@pytest.mark.parametrize(
    ("name", "cell", "why"),
    [
        ("item", [1, 999], "id 999 is outside its table"),
        ("item", [None], "null is not"),
        ("dense_features", [1.0], "a row has 1 entries"),
        ("dense_features", [math.nan] * WIDTH, "JSON cannot hold"),
    ],
)
def test_a_bad_row_is_named_and_the_old_output_stays(predict, name, cell, why):
    rows = samples()
    rows[37][name], rows[39]["user"] = cell, [-1]
    save("in.parquet", rows)
    Path("in.jsonl").write_text(lines(rows).replace("\n", "\n\n"))
    Path("out.jsonl").write_text("old")
    for source, place in (("in.parquet", "row 38"), ("in.jsonl", "line 75")):
        error = predict(f"{source} -o out.jsonl", 1)
        assert error.startswith(f"{source}, {place}, column {name!r}: ") and why in error
    assert Path("out.jsonl").read_text() == "old"


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"user": [1', """character 12, near '{"user": [1'"""),
        (b"[1]", "must be one JSON object"),
        (b'{"note": "\xe9"}', "not UTF-8"),
        (b'{"user": 1, "user": 2}', "'user' is given more than once"),
        (b"[" * 100_000, "nested too deeply"),
        (lines(samples()[:1]).replace("item", "items").encode(), "column 'item': it is missing"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(predict, line, why):
    Path("in.jsonl").write_bytes(lines(samples()).encode() + line + b"\n" + lines(samples()).encode())
    error = predict("in.jsonl -o out.parquet", 1)
    assert error.startswith("in.jsonl, line 51") and why in error


def test_parquet_holds_scores_that_are_not_finite(predict):
    rows = samples()
    rows[3]["dense_features"][0] = math.nan
    save("in.parquet", rows)
    assert np.flatnonzero(np.isnan(column(predict("in.parquet")))).tolist() == [3]


def test_a_kept_column_gets_a_type_for_all_its_lines(predict):
    early, late = {"a": None, "b": 1, "c": [], "d": 1}, {"a": "x", "b": 0.5, "c": [2], "d": 2**64 - 1}
    kept = [early] * 1100 + [late]
    save("in.jsonl", [samples()[0] | row for row in kept])
    rows = predict("in.jsonl -o out.parquet --keep a b --keep c d --batch 500")
    assert [{name: row[name] for name in early} for row in rows] == kept


@pytest.mark.parametrize(("early", "late", "line"), [(1, "x", 3), (2**60, 0.5, 1), (0.5, True, 3), (1, 2**70, 3)])
def test_a_kept_column_of_mixed_types_needs_json(predict, early, late, line):
    save("in.jsonl", [samples()[0] | {"id": id} for id in (early, early, late)])
    assert predict("in.jsonl -o out.parquet --keep id", 1).startswith(f"in.jsonl, line {line}, column 'id': ")
    assert column(predict("in.jsonl --keep id"), "id") == [early, early, late]


def test_kept_columns_that_json_lacks_or_the_file_lacks(predict):
    extra = {"day": datetime.date(2024, 2, 1), "price": decimal.Decimal("1.10"), "key": b"\xff", "label": math.nan}
    save("in.parquet", [samples()[0] | extra])
    save("in.jsonl", samples())
    (row,) = predict("in.parquet -o out.jsonl --keep day price key")
    assert (row["day"], row["price"], row["key"]) == ("2024-02-01", "1.10", "/w==")
    assert "row 1, column 'label': JSON cannot hold NaN" in predict("in.parquet -o out.jsonl --keep label", 1)
    assert "has no such column" in predict("in.parquet --keep absent", 1)
    assert "line 1, column 'absent': it is missing" in predict("in.jsonl --keep absent", 1)
    assert "has an output of that name" in predict("in.jsonl --keep output", 1)


class Shifted(torch.nn.Module):
    """Its ids are judged only where they reach the table."""

    def __init__(self, finish=lambda rows: {"rows": rows, "best": rows.argmax(1)}):
        super().__init__()
        self.table, self.finish = torch.nn.Embedding(10, 3), finish

    def forward(self, scale, ids):
        return self.finish(self.table(ids + 1) * scale[:, None, None])


def test_a_model_with_several_outputs_a_bounded_batch_and_remapped_ids(predict):
    model, batch = Shifted(), {0: torch.export.Dim("batch", min=3, max=5)}
    example = torch.ones(4), torch.zeros(4, 2, dtype=torch.int64)
    recexport.export(model, example, dynamic_shapes=(batch, batch)).compile().save("shifted.pt2")
    rows = [{"scale": 2, "ids": [at % 9, 1]} for at in range(11)]
    save("in.jsonl", rows)
    expected = model(torch.full([11], 2.0), torch.tensor(column(rows, "ids")))
    for target in ("out.jsonl", "out.parquet"):
        found = predict(f"in.jsonl -o {target}", model="shifted.pt2")
        assert all(column(found, f"output_{name}") == expected[name].tolist() for name in expected)
    rows[8]["ids"] = [1, 9]
    save("in.jsonl", rows)
    assert predict("in.jsonl", 1, "shifted.pt2").startswith("in.jsonl, line 9, column 'ids': ")


@pytest.mark.parametrize("finish", [lambda rows: rows.sum(0), lambda rows: rows[:, 0] @ rows[:, 1].T])
def test_an_output_without_a_row_for_each_sample_is_refused(predict, finish):
    recexport.export(Shifted(finish), (torch.ones(4), torch.zeros(4, 2, dtype=torch.int64))).save("whole.pt2")
    save("in.jsonl", [{"scale": 2, "ids": [1, 1]}] * 2)
    assert "'output' does not have one row of its own for each sample" in predict("in.jsonl", 1, "whole.pt2")


@pytest.mark.parametrize("target", ["out.jsonl", "out.parquet"])
def test_a_signal_leaves_no_file(predict, monkeypatch, target):
    save("in.jsonl", samples())
    monkeypatch.setattr(scoring.Scorer, "__call__", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    predict(f"in.jsonl -o {target}", 130)
    monkeypatch.setattr(scoring.Scorer, "__call__", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        predict(f"in.jsonl -o {target}")
    assert os.listdir() == ["in.jsonl"]


def in_a_process(exported, folder, before, target):
    save(str(folder / "in.jsonl"), samples() * 20)
    script = f"import sys; {before}; from recexport.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "predict", exported[0] / "model.pt2", "in.jsonl", "-o", target]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_a_native_file_needs_no_torch(exported, tmp_path):
    run = in_a_process(exported, tmp_path, "sys.modules['torch'] = None", "out.parquet")
    assert run.stdout == "Wrote out.parquet: 1,000 rows of output\n", run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("package", ["pyarrow", "tqdm"])
def test_a_missing_package_is_named(exported, tmp_path, package):
    run = in_a_process(exported, tmp_path, f"sys.modules[{package!r}] = None", "out.jsonl")
    assert run.stderr == f'recexport: error: predict needs {package}: pip install "recexport[predict]"\n'


@pytest.mark.slow
@pytest.mark.parametrize("target", ["out.jsonl", "out.parquet"])
def test_a_failed_write_leaves_the_old_output(exported, tmp_path, target):
    (tmp_path / target).write_text("old")
    run = in_a_process(exported, tmp_path, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (200, 200))", target)
    assert run.returncode == 1 and run.stderr.endswith(f"{target} was not written: File too large\n"), run.stderr
    assert (tmp_path / target).read_text() == "old" and sorted(os.listdir(tmp_path)) == ["in.jsonl", target]
