"""Every kind of program takes each spelling of a request, and refuses a bad one in the C library's words."""

import random

import pytest
import torch
from batches import KEYS, Requests, assert_same, kjt_of
from models import Apply, bag_collection, each_way, pooled, randomized
from natively import Function, natively
from torchrec import JaggedTensor, KeyedJaggedTensor

import recexport


def respelled(kjt, rng):
    keys = [key for key in kjt.keys() if key != "unread" or rng.random() < 0.5]
    rng.shuffle(keys)
    parts, dtype = (
        [kjt[key] for key in keys],
        rng.choice([torch.int32, torch.int64, torch.int16]),
    )
    lengths = torch.cat([part.lengths() for part in parts])
    bounds = {"lengths": lengths, "offsets": torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])}
    fields = {name: bounds[name].to(dtype) for name in rng.choice([["lengths"], ["offsets"], bounds])}
    if kjt.weights_or_none() is not None:
        fields["weights"] = torch.cat([part.weights() for part in parts]).to(rng.choice([torch.float32, torch.float64]))
    if kjt.variable_stride_per_key():
        fields["stride_per_key_per_rank"] = [[len(part.lengths())] for part in parts]
        fields["inverse_indices"] = kjt.inverse_indices()[0][::-1], kjt.inverse_indices()[1].flip(0).int()
    values = torch.cat([part.values() for part in parts]).to(rng.choice([dtype, dtype, torch.uint16, torch.uint64]))
    return KeyedJaggedTensor(keys, values, **fields)


@pytest.mark.parametrize("mixes_samples", [False, True])
@pytest.mark.parametrize("kind", [{}, {"weighted": True, "dtype": torch.int32}, {"vbe": True}], ids=str)
def test_spellings(kind, mixes_samples):
    def forward(self, dense, kjt):
        pooled = self.sparse(kjt).values()
        return torch.special.airy_ai(pooled).cumsum(0) if mixes_samples else pooled

    model = randomized(Apply(forward, sparse=bag_collection(weighted="weighted" in kind)))
    program = recexport.export(model, Requests((*KEYS, "unread"), **kind).example())
    fast = natively(program)
    for seed in range(40):
        dense, kjt = Requests(("extra", *KEYS, "unread"), **kind).draw(1 + seed % 5, seed, expand=seed % 3 == 0)
        other, want = respelled(kjt, random.Random(seed)), model(dense, kjt)
        assert_same(fast(dense, other), want)
        assert_same(program(dense, other), want)
        flat = program.flatten(dense, other)
        assert [tensor.dtype for tensor in flat] == [port.torch_dtype for port in program._schema.inputs]


def test_a_variable_batch_from_several_ranks():
    model, bags = randomized(pooled(bag_collection())), {"user": [[1], [2, 3]], "item": [[4]], "tags": [[], [8]]}
    kjt = kjt_of(bags, inverse={"user": [0, 1, 1], "item": [0, 0, 0], "tags": [1, 0, 1]})
    fields = {"stride_per_key_per_rank": [[1, 1], [0, 1], [2, 0]], "inverse_indices": kjt.inverse_indices()}
    ranks, dense = KeyedJaggedTensor(kjt.keys(), kjt.values(), lengths=kjt.lengths(), **fields), torch.ones(3, 6)
    for program in each_way(recexport.export(model, Requests(vbe=True).example())):
        assert_same(program(dense, ranks), model(dense, kjt))


def test_values_are_not_copied_for_the_sake_of_their_offsets():
    values, weights, offsets = torch.randn(5, 1000), torch.ones(5), torch.tensor([0, 2, 5])
    example = JaggedTensor(values, weights, offsets.diff().int())
    program = recexport.export(Function(lambda self, rows: rows.to_padded_dense(3) * rows.weights().sum()), (example,))
    flat = program.flatten(JaggedTensor(values, weights, offsets=offsets))
    assert flat[0] is values and flat[1] is weights
    assert_same(flat[2], example.lengths())
    for bad, message in [
        (JaggedTensor(values, weights[1:], offsets=offsets), r"shape \[4\]"),
        (JaggedTensor(values, offsets=offsets), "has no weights"),
        (JaggedTensor(values, weights, example.lengths(), offsets + 1), "args.0: the offsets start at 1"),
        (JaggedTensor(values.double(), weights, offsets=offsets), "args.0.values must be float32, not float64"),
    ]:
        with pytest.raises(recexport.InputError, match=message):
            program(bad)


@pytest.mark.parametrize(
    ("exported", "given", "fits", "unfit"),
    [
        (torch.int64, torch.uint64, 2**63 - 1, 2**63),
        (torch.int32, torch.uint32, 2**31 - 1, 2**31),
        (torch.int8, torch.uint64, 127, 2**64 - 1),
        (torch.uint64, torch.int64, 2**63 - 1, -1),
        (torch.uint32, torch.int64, 2**32 - 1, 2**32),
        (torch.uint16, torch.int8, 127, -128),
    ],
    ids=str,
)
def test_an_integer_is_converted_only_if_it_fits(exported, given, fits, unfit):
    program = recexport.export(Function(lambda self, ids: ids.clone()), (torch.zeros(3, dtype=exported),))
    for served in (program, natively(program)):
        assert served(torch.tensor([0, fits], dtype=given)).tolist() == [0, fits]
        with pytest.raises(recexport.InputError, match=f"args.0: {unfit} at position 1 does not fit"):
            served(torch.tensor([0, unfit], dtype=given))


def test_a_batch_with_no_keys():
    program = recexport.export(Function(lambda self, x, kjt: x + 1), (torch.ones(2), KeyedJaggedTensor.empty()))
    assert program(torch.zeros(3), KeyedJaggedTensor.empty()).tolist() == [1, 1, 1]
