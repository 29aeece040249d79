"""Random tables, graphs and corruptions."""

import functools
import tempfile
from unittest import mock

import pytest
import torch
from batches import KEYS, Requests, assert_same, kjt_of
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from hypothesis import given
from hypothesis import strategies as st
from merging import assert_as_alone, flat_request
from models import DIM, MODELS, Apply, bag_collection, randomized, sequence_collection
from natively import natively
from random_programs import examples
from tbes import FORMATS, bag_by_bag, random_tbe
from torch import nn
from torchrec import KeyedJaggedTensor

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.passes.runner import Runner

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]


@pytest.mark.slow
@examples(25)
@given(st.data())
def test_random_tables_against_the_bag_by_bag_reference(data):
    mode, weighted = data.draw(st.sampled_from(list(PoolingMode))), data.draw(st.booleans())
    dims = st.integers(1, 40).map(lambda quarter: 4 * quarter)
    dims = st.just(data.draw(dims)) if mode == PoolingMode.NONE else dims
    tables = data.draw(st.lists(st.tuples(st.integers(1, 9), dims, st.sampled_from(FORMATS)), min_size=1, max_size=4))
    features = data.draw(st.permutations([*range(len(tables)), 0]))
    tbe = random_tbe(
        tables, pooling_mode=mode, feature_table_map=features, row_alignment=data.draw(st.sampled_from([1, 16]))
    )
    model = Apply(lambda self, dense, kjt: self.tbe(kjt.values(), kjt.offsets(), kjt.weights_or_none()), tbe=tbe)
    dtype, programs = data.draw(st.sampled_from([torch.int32, torch.int64])), None
    for _ in range(3):
        batch = data.draw(st.integers(1, 6))
        own = [
            st.lists(st.lists(st.integers(0, tables[at][0] - 1), max_size=5), min_size=batch, max_size=batch)
            for at in features
        ]
        bags = {f"f{index}": data.draw(rows) for index, rows in enumerate(own)}
        weights = (
            {key: [[id / 3 - 1 for id in bag] for bag in rows] for key, rows in bags.items()} if weighted else None
        )
        request = torch.zeros(batch), kjt_of(bags, weights=weights, dtype=dtype)
        programs = programs or [program := recexport.export(model, request), natively(program)]
        for made in programs:
            assert_same(
                made(*request), bag_by_bag(tbe, list(bags.values()), weights and list(weights.values())), atol=1e-3
            )


WIDE, LONG = 2 * DIM, 4
# Each takes the model, the values so far of shape [batch, WIDE], one of shape [batch, LONG, WIDE], and its padding.
FLAT = [
    lambda self, a, b, s, padding: self.narrow(torch.cat([a, b], 1)),
    lambda self, a, b, s, padding: self.fourfold(torch.cat([a, b, a - b, b + a], 1)).relu(),
    lambda self, a, b, s, padding: self.same(a) + b,
    lambda self, a, b, s, padding: (a * b).tanh(),
    lambda self, a, b, s, padding: self.norm(a),
    lambda self, a, b, s, padding: torch.cat([a, b], 1)[:, DIM : DIM + WIDE],
    lambda self, a, b, s, padding: torch.cat([a[:, DIM:], a[:, :DIM]], 1),
    lambda self, a, b, s, padding: a - a.mean(0),
    lambda self, a, b, s, padding: self.same(a).softmax(0),
    lambda self, a, b, s, padding: a.flip(0),
    lambda self, a, b, s, padding: s.sum(1),
    lambda self, a, b, s, padding: (self.score(s).masked_fill(padding[..., None], -1e9).softmax(1) * s).sum(1),
    lambda self, a, b, s, padding: torch.where(~padding[..., None], self.same(s).relu(), 0.0).mean(1),
    lambda self, a, b, s, padding: (s @ s.transpose(1, 2))[:, torch.arange(WIDE) % LONG, torch.arange(WIDE) // LONG],
]
SEQUENTIAL = [
    lambda self, a, b, s, padding: self.narrow(torch.cat([a[:, None].expand_as(s), s], 2)),
    lambda self, a, b, s, padding: self.fourfold(torch.cat([q := a[:, None].expand_as(s), s, s - q, q * s], 2)),
    lambda self, a, b, s, padding: self.same(s.transpose(0, 1)).transpose(0, 1) + s,
    lambda self, a, b, s, padding: self.same(s).masked_fill(padding[..., None], 1.0),
    lambda self, a, b, s, padding: self.same(s).softmax(1),
]


def random_model(steps):
    def forward(self, dense, kjt):
        pooled, history = self.bags(kjt), self.sequences(kjt)["user"]
        padding = torch.arange(LONG) >= history.lengths()[:, None]
        flat, sequential = (
            [pooled["user"], pooled["item"], pooled["tags"], self.dense(dense)],
            [history.to_padded_dense(LONG)],
        )
        for kind, first, second in steps:
            made = (FLAT + SEQUENTIAL)[kind](
                self, flat[-1 - first % len(flat)], flat[second % len(flat)], sequential[-1], padding
            )
            (flat if made.dim() == 2 else sequential).append(made)
        return flat[-1], flat[-2], sequential[-1]

    layers = {"same": nn.Linear(WIDE, WIDE), "narrow": nn.Linear(2 * WIDE, WIDE), "fourfold": nn.Linear(4 * WIDE, WIDE)}
    layers |= {"dense": nn.Linear(6, WIDE), "score": nn.Linear(WIDE, 1), "norm": nn.LayerNorm(WIDE)}
    return randomized(Apply(forward, bags=bag_collection(dim=WIDE), sequences=sequence_collection(dim=WIDE), **layers))


STEP = st.tuples(st.integers(0, len(FLAT + SEQUENTIAL) - 1), st.integers(0, 5), st.integers(0, 9))
SHARING = kjt_of(
    {"user": [[1, 2], [3]], "item": [[4], [], [5], [6]], "tags": [[7], [8, 9]]},
    inverse={"user": [0, 0, 1, 1], "item": [0, 1, 2, 3], "tags": [0, 0, 1, 1]},
)


@pytest.mark.slow
@examples(25)
@given(st.lists(STEP, min_size=2, max_size=7), st.booleans())
def test_each_pass_leaves_a_random_graphs_results_unchanged(steps, variable):
    torch.manual_seed(0)
    model, requests = random_model(steps), Requests(vbe=variable)
    example = (torch.randn(4, 6), SHARING) if variable else requests.example()
    program = recexport.export(model, example, expand_sequences=True)
    with torch.no_grad():
        want, batch = model(*requests.draw(9, seed=1, longest=6, expand=True)), requests.draw(9, seed=1, longest=6)
        graph, tolerance = (
            program._graph.copy(),
            {"rtol": 1e-3, "atol": 1e-4 * float(max(part.abs().max() for part in want))},
        )

        def checked(runner, *args, run=Runner.run):
            if count := run(runner, *args):
                graph.module.graph.lint()
                assert_same(graph.bound()(*program.flatten(*batch)), want, **tolerance)
            return count

        with mock.patch.object(Runner, "run", checked):
            fuse(graph, program._schema.shared_rows)
        assert_same(program.portable()(*batch), want, **tolerance)
        assert_same((fast := natively(program))(*batch), want, **tolerance)
    if "In torch" not in fast.explain():
        with tempfile.NamedTemporaryFile() as file:
            fast.save(file.name)
            predictor = recexport.Predictor(file.name)
        assert_as_alone(predictor, [flat_request(program, *requests.draw(size, size)) for size in (1, 4, 2, 9)])


@functools.cache
def programs_of(name):
    program = MODELS[name].export(MODELS[name].build())
    return program, program.compile()


NASTY = st.sampled_from([-1, 0, 1, 29, 30, 2**22, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**31), -(2**63)])


@pytest.mark.parametrize("name", ["quantized_dlrm", "target_attention", "vbe_dlrm", "vbe_attention"])
@examples(150)
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 10**4), NASTY), min_size=1, max_size=3))
def test_a_corrupted_batch_raises_or_is_still_valid(name, batch, corruptions):
    torch.set_num_threads(2)
    dense, kjt = MODELS[name].requests.draw(batch, seed=batch)
    tensors, variable = [kjt.values(), kjt.lengths()], {}
    if kjt.variable_stride_per_key():
        tensors += [torch.tensor(kjt.stride_per_key_per_rank()), kjt.inverse_indices()[1]]
        variable = {"stride_per_key_per_rank": tensors[2], "inverse_indices": kjt.inverse_indices()}
    for which, place, number in corruptions:
        if (tensor := tensors[which % len(tensors)].view(-1)).numel():
            tensor[place % tensor.numel()] = number
    outcomes = []
    for program in programs_of(name):
        try:
            outcomes.append(program(dense, KeyedJaggedTensor(list(KEYS), tensors[0], lengths=tensors[1], **variable)))
        except recexport.InputError:
            outcomes.append(None)
    assert_same(*outcomes, atol=1e-4)
