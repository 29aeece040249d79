"""Operations on TorchRec's containers inside a model."""

import pytest
import torch
from batches import KEYS, Requests, assert_same, kjt_of
from expecttest import assert_expected_inline
from models import VBE, Apply, Case, bag_collection, check_each_way, each_way, sequence_collection
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embedding import pad_vbe_kjt_lengths
from torchrec.modules.regroup import KTRegroupAsDict

import recexport
from recexport.testing import snapshot

WEIGHTED = Requests(weighted=True)


def of_kjt(function, requests=WEIGHTED):
    return Case(lambda: Apply(lambda self, dense, kjt: function(kjt)), requests)


def everything(kjt):
    first, nothing, rest = kjt.split([1, 0, 2])
    return {
        "split": [first, rest, kjt.split([2])[0], nothing.values()],
        "permute": kjt.permute([2, 0]),
        "concat": KeyedJaggedTensor.concat([rest, first]),
        "to_dict": kjt.to_dict(),
        "from_jt_dict": KeyedJaggedTensor.from_jt_dict({"b": kjt["tags"], "a": kjt["user"]}),
        "offsets": [kjt.offsets(), kjt["item"].offsets()],
    }


@pytest.mark.parametrize("requests", [WEIGHTED, Requests(vbe=True, dtype=torch.int32)], ids=["plain", "vbe"])
def test_rearranging_keys(requests):
    check_each_way(of_kjt(everything, requests))


def test_padding():
    def pad(kjt):
        item = kjt["item"]
        return item.to_padded_dense(3, -1), item.to_padded_dense(), item.to_padded_dense_weights(30, 0.5)

    check_each_way(of_kjt(pad))


def test_numbers_that_the_model_asks_for_are_read_on_each_call():
    def numbers(kjt):
        return kjt.stride(), kjt.length_per_key(), kjt.offset_per_key(), kjt.values().split(kjt.length_per_key())

    check_each_way(of_kjt(numbers))


def test_splitting_by_tensor_lengths():
    def split(kjt):
        return torch.tensor_split(kjt.values(), kjt.lengths().view(3, -1).sum(1).cumsum(0)[:-1])

    program = check_each_way(of_kjt(split, Requests()))
    # The same ids, spread differently: integers in the trace would give the old split.
    for bags in ([[1]], [[2, 3]], [[4, 5, 6]]), ([[1, 2, 3, 4]], [[]], [[5, 6]]):
        pieces = program(torch.zeros(1, 6), kjt_of(dict(zip(KEYS, bags))))
        assert [piece.tolist() for piece in pieces] == [own[0] for own in bags]
    assert_expected_inline(
        snapshot(program),
        """\
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
checked_lengths: i64[3, s2] = recexport.checked_lengths(kjt_values, kjt_lengths, None, None, '["user", "item", "tags"]')
sum: i64[3] = sum(checked_lengths, [1])
cumsum: i64[3] = cumsum(sum, 0)
slice: i64[2] = slice(cumsum, start=0, end=-1)
ones: i64[s1] = ones([s1], dtype=int64)
sum#2: i64[1] = sum(ones, [0], True)
lt: bool[2] = lt(slice, 0)
add: i64[2] = add(slice, sum#2)
where: i64[2] = where(lt, add, slice)
clamp: i64[2] = clamp(where, 0)
minimum: i64[2] = minimum(clamp, sum#2)
zeros_like: i64[1] = zeros_like(sum#2)
cat: i64[4] = cat([zeros_like, minimum, sum#2])
diff: i64[3] = diff(cat)
split_by_lengths: (i64[u0], i64[u1], i64[u2]) = recexport.split_by_lengths(kjt_values, diff)
return split_by_lengths[0], split_by_lengths[1], split_by_lengths[2]""",
    )


def test_vbe_padding_and_expansion():
    bags, inverse = {"u": [[1, 2]], "i": [[3], [], [4, 5]]}, {"i": [2, 2, 0, 1], "u": [0, 0, 0, 0]}
    weights = {key: [[id / 10 for id in bag] for bag in rows] for key, rows in bags.items()}
    request = torch.zeros(4), kjt_of(bags, weights=weights, inverse=inverse)
    model = Apply(lambda self, dense, kjt: (recexport.pad_vbe(kjt), recexport.expand_vbe(kjt)))
    program = recexport.export(model, request)
    for run in (model, *each_way(program)):
        padded, expanded = run(*request)
        assert padded.lengths().tolist() == [2, 0, 0, 0, 1, 0, 2, 0]
        assert expanded.lengths().tolist() == [2, 2, 2, 2, 2, 2, 1, 0]
        assert expanded.values().tolist() == [1, 2] * 4 + [4, 5, 4, 5, 3]
        assert_same([padded.weights(), expanded.weights()], [padded.values() / 10, expanded.values() / 10])
    assert_expected_inline(
        snapshot(program),
        """\
input dense: f32[s0]
input kjt_values: i64[s1]
input kjt_weights: f32[s1]
input kjt_lengths: i64[s2]
input kjt_strides: i32[2]
input kjt_inverse: i64[2, s3]
checked_lengths: i64[s2] = recexport.checked_lengths(kjt_values, kjt_lengths, kjt_strides, kjt_inverse, '["u", "i"]')
pad_vbe: i64[2, s3] = recexport.pad_vbe(checked_lengths, kjt_strides, kjt_inverse)
expand_vbe: (i64[u0], i64[2, s3]) = recexport.expand_vbe(kjt_values, checked_lengths, kjt_strides, kjt_inverse)
index_select: i64[u0] = index_select(kjt_values, 0, expand_vbe[0])
index_select#2: f32[u0] = index_select(kjt_weights, 0, expand_vbe[0])
view: i64[2*s3] = view(pad_vbe, [-1])
view#2: i64[2*s3] = view(expand_vbe[1], [-1])
return kjt_values, kjt_weights, view, index_select, index_select#2, view#2""",
    )


def test_torchrecs_own_vbe_padding():
    check_each_way(of_kjt(pad_vbe_kjt_lengths, VBE))


def test_inverse_indices_outlive_permute_and_split():
    def rearranged(self, dense, kjt):
        return self.sparse(KeyedJaggedTensor.concat(kjt.permute([2, 0, 1]).split([1, 2])[::-1]))

    check_each_way(Case(lambda: Apply(rearranged, sparse=bag_collection()), VBE, expand=True))


def test_regrouping():
    def regroup(self, dense, kjt):
        both = [self.first(kjt), self.second(kjt)]
        return self.regroup(both), KeyedTensor.regroup(both, [["tags", "user"], ["tags"]])

    parts = {"first": bag_collection(keys=KEYS[:2]), "second": bag_collection(keys=KEYS[2:], dim=4)}
    check_each_way(
        Case(lambda: Apply(regroup, regroup=KTRegroupAsDict([["tags", "user"], ["item"]], ["x", "y"]), **parts))
    )


def test_a_batch_that_is_built_inside_the_model():
    def hashed(self, dense, kjt):
        own = KeyedJaggedTensor.from_offsets_sync(kjt.keys(), kjt.values() * 7 % 30, kjt.offsets())
        lengths = kjt.lengths().view(3, -1).t().float()
        history = JaggedTensor(self.sequences(own)["item"].values() * 2, lengths=kjt["item"].lengths())
        return torch.cat([self.bags(own).values(), lengths, history.to_padded_dense(2).flatten(1)], 1)

    check_each_way(
        Case(lambda: Apply(hashed, bags=bag_collection(), sequences=sequence_collection()), Requests(rows=10**9))
    )
