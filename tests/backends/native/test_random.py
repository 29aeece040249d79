"""Random draws in the library: their distributions, and that no two are the same."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from batches import kjt_of
from models import Apply, bag_collection
from natively import Function, natively
from torch import distributions
from torch.nn import functional as F

import recexport

WEIGHTS = [0.5, 0, 3, 1.5]
# Each gives one number for each element of a vector of ones.
DRAWS = {
    "rand": lambda x: torch.rand(x.shape[0]),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.float64),
    "narrow": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape[0]),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "below_a_size": lambda x: torch.randint(x.shape[0], x.shape, dtype=torch.int32),
    "random_": lambda x: torch.empty_like(x).random_(2, 9),
    "randperm": lambda x: torch.randperm(x.shape[0]) - torch.arange(x.shape[0]),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.8),
    "normal": lambda x: torch.normal(x, x * 3),
    "normal_": lambda x: torch.empty_like(x).normal_(2, 0.5),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "exponential_": lambda x: torch.empty_like(x).exponential_(2),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(1, 2),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.3),
    "second_of_two": lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 2)[:, 1],
    "with_replacement": lambda x: torch.multinomial(torch.tensor(WEIGHTS), x.shape[0], replacement=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * torch.tensor(WEIGHTS))[:, 0],
    "rare_events": lambda x: torch.poisson(x * 2.5),
    "many_events": lambda x: torch.poisson(x * 40),
    "gamma": lambda x: distributions.Gamma(x * 0.4, 2.0, validate_args=False).sample(),
    "beta": lambda x: distributions.Beta(x * 30, x * 2, validate_args=False).sample(),
}


def distance(a, b):
    """Kolmogorov and Smirnov's: the largest difference between two samples' cumulative distributions."""
    a, b = a.double().sort().values, b.double().sort().values
    below = [torch.searchsorted(each, torch.cat([a, b]), right=True) / len(each) for each in (a, b)]
    return (below[0] - below[1]).abs().max()


def compiled(function, size=4):
    fast = natively(recexport.export(Function(lambda m, x: function(x)), (torch.ones(size),)))
    assert "In torch" not in fast.explain(), fast.explain()
    return fast


@pytest.mark.exhaustive
@pytest.mark.one_stack
def test_each_distribution_is_torchs():
    fast, ones = compiled(lambda x: {name: draw(x) for name, draw in DRAWS.items()}), torch.ones(20_000)
    torch.manual_seed(0)
    for name, got in fast(ones).items():
        want = DRAWS[name](ones)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        assert distance(got, want) < 0.025, name
    assert all(len(each) == 1 for each in fast(torch.ones(1)).values())


@pytest.fixture(scope="module")
def noisy():
    return compiled(
        lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x), x[0] * torch.rand(4)[:1].expand_as(x)])
    )


def test_draws_differ_by_place_by_sample_and_by_call(noisy):
    torch.manual_seed(0)
    first, second = noisy(torch.ones(5)), noisy(torch.ones(5))
    assert len(torch.cat([first, second]).unique()) == 2 * (5 + 5 + 1)


def test_candidates_of_one_user_draw_apart():
    """What depends only on a user's rows is computed once for the user. Noise of that shape must not be."""

    def forward(self, dense, kjt):
        user = self.sparse(kjt)["user"].tanh()
        return torch.normal(user, 1.0) + torch.rand_like(user).sin()

    inverse = {"user": [0] * 4, "item": [0, 1, 2, 3]}
    request = torch.zeros(4, 1), kjt_of({"user": [[1, 2]], "item": [[3], [4], [], [5]]}, inverse=inverse)
    fast = natively(recexport.export(Apply(forward, sparse=bag_collection(keys=tuple(inverse))).eval(), request))
    assert len(fast(*request)[:, 0].unique()) == 4


def test_torchs_seed_repeats_them(noisy):
    def after_seeding(seed):
        torch.manual_seed(seed)
        return noisy(torch.ones(5)).tolist()

    assert after_seeding(1) == after_seeding(1) != after_seeding(2)


@pytest.mark.slow
def test_threads_and_forked_workers_draw_their_own(tmp_path):
    class Noise(torch.nn.Module):
        def forward(self, x):
            return torch.randint(2**62, x.shape)

    recexport.export(Noise(), (torch.ones(4),)).compile().save(tmp_path / "noise.pt2")
    predictor, forking = recexport.Predictor(tmp_path / "noise.pt2"), multiprocessing.get_context("fork")

    def draw(_=None):
        return int(predictor.predict({"x": torch.ones(1).numpy()})["output"][0])

    drawn, queue = [draw()], forking.SimpleQueue()
    for _ in range(2):
        (worker := forking.Process(target=lambda: queue.put(draw()))).start()
        worker.join()
        assert worker.exitcode == 0
        drawn.append(queue.get())
    with ThreadPoolExecutor(4) as threads:
        drawn += [draw(), *threads.map(draw, range(40))]
    assert len(set(drawn)) == len(drawn)


@pytest.mark.exhaustive
def test_torch_compile_leaves_dropout_on():
    torch.manual_seed(0)
    with torch.no_grad():
        found = torch.compile(lambda x: F.dropout(x, 0.75), backend="recexport")(torch.ones(4000))
    assert found.unique().tolist() == [0, 4]
    assert found.mean() == pytest.approx(1, abs=0.15)
