"""What the tests of files that run without recexport share: opening each kind, and requests that it must refuse."""

import json
import zipfile

import pytest
import torch
from batches import KEYS, ROWS, Requests, assert_same
from models import Apply, Case, bag_collection, quantized, sequence_collection, table_configs
from torch import nn
from torch.utils._pytree import tree_leaves
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType

ODD_KEYS = ('a "b"\\', "a/b.c", "名前 %s{}\n")


def open_torchscript(path):
    extra = {"recexport.json": ""}
    return torch.jit.load(path, _extra_files=extra), json.loads(extra["recexport.json"])


def open_onnx(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)

    def run(*flat):
        feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), flat, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run, json.loads(session.get_modelmeta().custom_metadata_map["recexport.json"])


def open_package(path):
    import torch._inductor.codecache

    with zipfile.ZipFile(path) as file:
        return torch._inductor.aoti_load_package(str(path)), json.loads(file.read("model/extra/recexport.json"))


def assert_agrees(run, program, model, case, batches=None):
    with torch.no_grad():
        for given, plain in zip(batches or case.requests.edges(), batches or case.requests.edges(case.expand)):
            assert_same(list(run(*program.flatten(*given))), tree_leaves(model(*plain)))


def _with(tensor, at, number):
    changed = tensor.clone()
    changed.view(-1)[at] = number
    return changed


def bad_requests(flat, schema):
    """Each is a good request with one fault."""
    roles = [port["role"] for port in schema["inputs"]]
    faults = {
        "tensor": [lambda dense: dense[:1], lambda dense: dense[:, 1:], lambda dense: dense[0], torch.Tensor.double],
        "values": [
            *(lambda ids, bad=bad: _with(ids, 0, bad) for bad in (ROWS, -1, 2**32 + 1, -(2**63), 2**63 - 1)),
            lambda ids: _with(ids, -1, ROWS),
            lambda ids: ids[:-1],
            torch.Tensor.float,
            torch.Tensor.int,
        ],
        "weights": [lambda weights: weights[:1], lambda weights: weights[:-1]],
        "lengths": [
            lambda lengths: lengths + 1,
            lambda lengths: _with(_with(lengths, 0, -1), 1, lengths.view(-1)[:2].sum() + 1),
            lambda lengths: _with(lengths, 0, 2**62),
            lambda lengths: _with(lengths, 1, -(2**62)),
            lambda lengths: lengths[1:],
        ],
        "strides": [lambda strides: strides + 1, lambda strides: _with(strides, 0, -1)],
        "inverse": [lambda inverse: _with(inverse, 0, -1), lambda inverse: _with(inverse, 0, 5)],
    }
    for at, role in enumerate(roles):
        for fault in faults[role]:
            yield (*flat[:at], fault(flat[at]), *flat[at + 1 :])


def assert_refuses_bad_requests(run, flat, schema):
    before = run(*flat)
    for bad in bad_requests(flat, schema):
        with pytest.raises(Exception, match=r"bad batch|INVALID_ARGUMENT|Non-zero status code|API call failed"):
            run(*bad)
    torch.testing.assert_close(run(*flat), before, rtol=0, atol=0)


def _mixed_tables():
    tables = [
        EmbeddingBagConfig(ROWS, 8, name="shared", feature_names=["user", "tags"]),
        EmbeddingBagConfig(ROWS + 7, 8, name="larger", feature_names=["item"]),
        EmbeddingBagConfig(ROWS, 12, name="mean", feature_names=["item"], pooling=PoolingType.MEAN),
    ]
    return EmbeddingBagCollection(tables)


def _pooled(self, dense, kjt):
    return self.sparse(kjt).values() + dense[:, :1]


def _sequences(self, dense, kjt):
    found = self.sparse(kjt)
    return found["user"].values(), found["item"].to_padded_dense().sum(1) + dense[:, :1], found["tags"].values(), dense


def _odd_names():
    tables = [EmbeddingBagConfig(ROWS, 8, name=f"t{at}", feature_names=[key]) for at, key in enumerate(ODD_KEYS)]
    return Apply(_pooled, sparse=EmbeddingBagCollection(tables))


def _longest(self, dense, kjt):
    item = kjt["item"]
    return self.bag(item.values(), item.offsets()), _pooled(self, dense, kjt)


LOOKUPS = {
    "mixed": Case(lambda: Apply(_pooled, sparse=_mixed_tables())),
    "int8": Case(lambda: quantized(Apply(_pooled, sparse=EmbeddingBagCollection(table_configs())))),
    "weighted_vbe": Case(lambda: Apply(_pooled, sparse=bag_collection(True)), Requests(weighted=True, vbe=True)),
    "weighted_int8": Case(lambda: quantized(Apply(_pooled, sparse=bag_collection(True))), Requests(weighted=True)),
    "maximum": Case(
        lambda: Apply(
            _longest, sparse=bag_collection(), bag=nn.EmbeddingBag(ROWS, 4, mode="max", include_last_offset=True)
        )
    ),
    "sequences": Case(lambda: Apply(_sequences, sparse=sequence_collection())),
    "odd_names": Case(_odd_names, Requests(keys=ODD_KEYS)),
}


def _many_operators(self, dense, kjt):
    """What models do beside their lookups, on integers that no float holds and on tensors that may be empty."""
    ids, lengths = kjt.values(), kjt.lengths().view(len(KEYS), -1)
    hashed = (ids + 1) * -7046029254386353131
    mixed = hashed ^ (hashed >> 29) ^ (hashed << 7) ^ (hashed >> (ids & 7))
    flags, column = dense > 0, ids[:, None].float() * self.boundaries
    return {
        "hash": (mixed, mixed % 1000003, mixed & 0xFFFF, ~mixed | 3, mixed.int(), mixed.abs(), mixed.clamp(-5, 2**40)),
        "division": (
            mixed // 12345,
            torch.div(mixed, 977, rounding_mode="floor"),
            torch.div(mixed, -977, rounding_mode="trunc"),
            torch.fmod(mixed, 977),
            ids / 4,
        ),
        "sums": ((mixed >> 12).sum(), flags.sum(1), lengths.int().sum(0, keepdim=True), flags.cumsum(1), column.sum(0)),
        "logic": ((ids > 28).any(), (ids < 29).all(), flags.any(1), flags.all(-1, keepdim=True), flags == True),  # noqa: E712
        "masks": (
            torch.where(flags, dense > 1, dense < -1),
            flags.masked_fill(dense > 1, False),
            flags.new_full([2], True),
        ),
        "search": (
            torch.bucketize(dense, self.boundaries),
            torch.searchsorted(lengths.flatten().cumsum(0), ids, right=True),
            torch.isin(ids, self.boundaries.long()),
        ),
        "order": (
            dense.sort(1)[0],
            dense.argsort(1, descending=True),
            dense.topk(2)[1],
            dense.max(1)[0],
            dense.argmax(1),
        ),
        "shapes": (
            column.reshape(ids.shape[0], 2, 2).flatten(1),
            column.t().reshape(2, 2, ids.shape[0]),
            torch.stack(dense.chunk(2, 1)).flip(0).roll(1, 2),
            dense.repeat_interleave(2, 1),
            dense.new_ones((dense.shape[0] - 8) // 3 + 4),
            dense[flags],
            dense[:, [0, 2]],
        ),
        "scatter": (
            dense.new_zeros(ROWS).index_add(0, ids, ids.float()),
            nn.functional.one_hot(ids, ROWS),
            dense.gather(1, flags.long()),
        ),
        "floats": (
            dense.abs().log1p(),
            nn.functional.normalize(dense),
            nn.functional.gelu(dense).softmax(1),
            torch.einsum("bi,bj->bij", dense, dense).triu(1),
            dense.masked_fill(flags, -torch.inf).nan_to_num(neginf=-9.0),
            1 - 2**dense,
            torch.where(flags, 1.0, 0.0),
            dense.std(1),
            self.norm(dense),
        ),
    }


class ManyOperators(nn.Module):
    forward = _many_operators

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("boundaries", torch.tensor([-1.0, 0.0, 0.5, 2.0]))


MANY_OPERATORS = Case(ManyOperators)


def assert_operators_agree(run, program, model):
    for batch in MANY_OPERATORS.requests.edges():
        with torch.no_grad():
            wanted = {f"{kind} {at}": each for kind, group in model(*batch).items() for at, each in enumerate(group)}
        for (name, want), got in zip(wanted.items(), run(*program.flatten(*batch)), strict=True):
            tolerance = {"rtol": 1e-4, "atol": 1e-5} if want.is_floating_point() else {}
            torch.testing.assert_close(got, want, msg=lambda said, name=name: f"{name}: {said}", **tolerance)
