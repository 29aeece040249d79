"""Train a small HSTU to predict a user's next movie, export it with its top-k, and serve it through `Predictor`.

HSTU is the layer of Zhai et al., "Actions Speak Louder than Words", ICML 2024. Each user's last movie is held out, and
ranked among all those that the user has not seen.
"""

import argparse
import collections
import logging
import random
import statistics
import tempfile
import time
from pathlib import Path

import movielens_data
import torch
from torch import nn
from torch.nn import functional as F
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import recexport

DIM, HEADS, CONTEXT, TOP = 64, 2, 50, 10
# torch 2.14 warns of a call that TorchRec makes for each KeyedJaggedTensor.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread, self.join, self.dropout = nn.Linear(DIM, 4 * DIM), nn.Linear(DIM, DIM), nn.Dropout(0.3)
        self.by_distance = nn.Parameter(torch.zeros(CONTEXT))

    def forward(self, x):
        gate, query, key, value = F.silu(self.spread(F.layer_norm(x, [DIM]))).unflatten(2, (4, HEADS, -1)).unbind(2)
        distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        scores = torch.einsum("bihd,bjhd->bhij", query, key) + self.by_distance[distance.abs()]
        mixed = torch.einsum("bhij,bjhd->bihd", F.silu(scores) * (distance >= 0) / CONTEXT, value)
        return x + self.join(self.dropout(gate.flatten(2) * F.layer_norm(mixed.flatten(2), [DIM])))


class Recommender(nn.Module):
    """Nothing here knows of recexport. It pads each history, and the served file does no work on that padding."""

    def __init__(self, movies):
        super().__init__()
        table = EmbeddingConfig(
            movies, DIM, "movies", feature_names=["recent"], weight_init_min=-0.1, weight_init_max=0.1
        )
        self.sparse, self.layers = EmbeddingCollection([table]), nn.Sequential(nn.Dropout(0.3), Layer(), Layer())

    def states(self, features):
        return self.layers(self.sparse(features)["recent"].to_padded_dense(CONTEXT) * DIM**0.5)

    def scores(self, states):
        return F.layer_norm(states, [DIM]) @ self.sparse.embeddings["movies"].weight.t()

    def forward(self, features):
        """The best movies that each user has not seen."""
        lengths, seen = features["recent"].lengths(), features["seen"]
        scores = self.scores(self.states(features)[torch.arange(lengths.shape[0]), lengths - 1])
        scores[torch.repeat_interleave(seen.lengths()), seen.values()] = -torch.inf
        return scores.topk(TOP).indices


def request_of(histories):
    return {"recent": [history[-CONTEXT:] for history in histories], "seen": histories}


def batch_of(request):
    bags = [bag for feature in request.values() for bag in feature]
    values, lengths = torch.tensor([movie for bag in bags for movie in bag]), torch.tensor(list(map(len, bags)))
    return KeyedJaggedTensor(list(request), values, lengths=lengths)


def train(model, histories, steps):
    """Each position of a stretch of a history predicts the next."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for _ in range(steps):
        chosen = random.choices(histories, [len(history) ** 0.5 for history in histories], k=64)
        starts = [random.randint(0, max(len(history) - CONTEXT - 1, 0)) for history in chosen]
        stretches = [history[start : start + CONTEXT + 1] for history, start in zip(chosen, starts)]
        features = batch_of({"recent": [stretch[:-1] for stretch in stretches]})
        states = model.states(features)[torch.arange(CONTEXT) < features.lengths()[:, None]]
        following = torch.tensor([movie for stretch in stretches for movie in stretch[1:]])
        optimizer.zero_grad()
        F.cross_entropy(model.scores(states), following).backward()
        optimizer.step()
        schedule.step()


def quality(lists, targets):
    """Hit rate and NDCG."""
    hits = (torch.tensor(lists) == torch.tensor(targets)[:, None]).double()
    return hits.sum(1).mean().item(), (hits / torch.arange(2, TOP + 2).log2()).sum(1).mean().item()


def ask_each(recommend, requests):
    """Each user's list, and the median microseconds for one."""
    lists, seconds = [], []
    for request in requests:
        start = time.perf_counter()
        lists.append(recommend(request)[0].tolist())
        seconds.append(time.perf_counter() - start)
    return lists, statistics.median(seconds) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options, ratings = movielens_data.from_command_line(parser)
    by_user = collections.defaultdict(list)
    for user, movie, _, _ in sorted(ratings, key=lambda rating: rating[3]):
        by_user[user].append(movie)
    histories, targets = zip(*((movies[:-1], movies[-1]) for movies in by_user.values() if len(movies) > 2))

    random.seed(0)
    torch.manual_seed(0)
    train(model := Recommender(max(rating[1] for rating in ratings) + 1), histories, options.steps)
    print(f"Trained for {options.steps} steps on {len(histories)} users, without the last movie of each.")

    requests = [request_of([history]) for history in histories]
    with torch.no_grad():
        eager = ask_each(model.eval(), map(batch_of, requests))
    with tempfile.TemporaryDirectory() as folder:
        program = recexport.export(model, (batch_of(request_of(histories[:4])),))
        program.compile().save(path := Path(folder, "hstu.pt2"))
        predictor = recexport.Predictor(path)
        served = ask_each(lambda request: predictor.predict(request)["output"], requests)
    popular = [movie for movie, _ in collections.Counter(m for history in histories for m in history).most_common()]
    baseline = [[movie for movie in popular if movie not in seen][:TOP] for seen in map(set, histories)]

    print(f"\n{'':20}{'HR@10':>8}{'NDCG@10':>9}{'One user':>12}")
    for name, (lists, microseconds) in {"Most popular": (baseline, 0), "Eager": eager, "Predictor": served}.items():
        print(
            "{:20}{:8.4f}{:9.4f}".format(name, *quality(lists, targets))
            + f"{microseconds:9,.0f} us" * bool(microseconds)
        )
    print(f"\n{sum(map(list.__eq__, eager[0], served[0]))} of {len(targets)} users get the same list from both.")
    # Scores that tie to within rounding may change places.
    if any(abs(a - b) > 1 / len(targets) for a, b in zip(quality(eager[0], targets), quality(served[0], targets))):
        parser.exit(1, "The served file does not agree with eager.\n")


if __name__ == "__main__":
    main()
