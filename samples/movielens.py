"""Train a ranking model on MovieLens-100K, quantize and export it, and rank one user's movies in a fresh process.

The model predicts a rating of 4 or 5 from the user, the movie, and the movies that the user liked before.
"""

import argparse
import bisect
import collections
import multiprocessing
import statistics
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import movielens_data
import torch
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import recexport
import recexport.training

KEYS, DIM, HISTORY, CANDIDATES = ["user", "history", "movie"], 16, 20, 500


class Event(NamedTuple):
    user: int
    history: list[int]
    movie: int
    liked: bool


def events_of(ratings):
    """In order of time. A history holds only likes from an earlier second, so never the event's own label."""
    likes, times, events = collections.defaultdict(list), collections.defaultdict(list), []
    for user, movie, stars, time in sorted(ratings, key=lambda rating: rating[3]):
        events.append(Event(user, likes[user][: bisect.bisect_left(times[user], time)][-HISTORY:], movie, stars >= 4))
        if stars >= 4:
            likes[user].append(movie)
            times[user].append(time)
    return events


def kjt_of(bags, **variable):
    values, lengths = [id for bag in bags for id in bag], [len(bag) for bag in bags]
    return KeyedJaggedTensor(KEYS, torch.tensor(values), lengths=torch.tensor(lengths), **variable)


def batch_of(events):
    """An ordinary batch: every feature has a row for each event."""
    return kjt_of([[e.user] for e in events] + [e.history for e in events] + [[e.movie] for e in events])


def request_of(events):
    """The same as a variable batch (VBE): each user and history is sent once, however many movies it goes with."""
    contexts = {}
    rows = [contexts.setdefault((event.user, tuple(event.history)), len(contexts)) for event in events]
    return kjt_of(
        [[user] for user, _ in contexts] + [history for _, history in contexts] + [[e.movie] for e in events],
        stride_per_key_per_rank=[[len(contexts)], [len(contexts)], [len(events)]],
        inverse_indices=(KEYS, torch.tensor([rows, rows, list(range(len(events)))])),
    )


class Ranker(nn.Module):
    """The movie attends to the history. Nothing here knows of recexport, or of variable batches."""

    def __init__(self, users, movies):
        super().__init__()
        tables = [("users", users, ["user"]), ("movies", movies, ["history", "movie"])]
        self.sparse = EmbeddingCollection(
            [EmbeddingConfig(rows, DIM, name, feature_names=keys) for name, rows, keys in tables]
        )
        self.head = nn.Sequential(nn.Linear(5 * DIM + 1, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features):
        found = self.sparse(features)
        user, movie = (found[key].to_padded_dense(1)[:, 0] for key in ("user", "movie"))
        history, lengths = found["history"].to_padded_dense(HISTORY), found["history"].lengths()[:, None]
        attention = (history * movie[:, None]).sum(2).masked_fill(torch.arange(HISTORY) >= lengths, -1e9).softmax(1)
        taste = (attention[..., None] * history).sum(1)
        return self.head(torch.cat([user, movie, taste, user * movie, taste * movie, lengths / HISTORY], 1))[:, 0]


def train(model, events, steps):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-4)
    for _ in range(steps):
        chosen = [events[at] for at in torch.randint(len(events), (512,)).tolist()]
        labels = torch.tensor([float(event.liked) for event in chosen])
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch_of(chosen)), labels).backward()
        optimizer.step()


def auc(scores, events):
    """The chance that a liked movie scores above one that was not. A tie counts half."""
    liked = torch.tensor([event.liked for event in events])
    others = scores[~liked].sort().values
    below = sum(torch.searchsorted(others, scores[liked], side=side).sum() for side in ("left", "right")) / 2
    return float(below / (liked.sum() * len(others)))


@torch.no_grad()
def measure(run, encode, test, candidates):
    """The AUC on `test`, the candidates' scores, and the median microseconds to score them."""
    request = encode(candidates)
    seconds = statistics.median(timeit.repeat(lambda: run(request), number=1, repeat=100))
    return auc(run(encode(test)), test), run(request).tolist(), seconds * 1e6


def serve(path, test, candidates):
    return measure(recexport.load(path), request_of, test, candidates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    options, ratings = movielens_data.from_command_line(parser)

    events = events_of(ratings)
    past, test = events[: len(events) * 9 // 10], events[len(events) * 9 // 10 :]
    torch.manual_seed(0)
    model = Ranker(users=max(e.user for e in events) + 1, movies=max(e.movie for e in events) + 1)
    train(model, past, options.steps)
    print(f"Trained for {options.steps} steps on the first {len(past):,} ratings. The last {len(test):,} are the test.")

    # For the last user to rate, the most rated movies that they had not seen by then.
    last = events[-1]
    seen = {event.movie for event in events[:-1] if event.user == last.user}
    popular = [movie for movie, _ in collections.Counter(e.movie for e in past).most_common() if movie not in seen]
    candidates = [last._replace(movie=movie) for movie in popular[:CANDIDATES]]
    before = measure(model.eval(), batch_of, test, candidates)

    example = (request_of(candidates),)
    program = recexport.training.export(model, example, quantize=torch.int8, expand_sequences=True)
    with tempfile.TemporaryDirectory() as folder:
        program.compile().save(path := Path(folder, "ranker.pt2"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            after = fresh_process.submit(serve, path, test, candidates).result()

    print(f"\n{'':36}{'AUC':>6}{f'{len(candidates)} movies':>13}  Top five for user {last.user}")
    for name, (area, scores, microseconds) in {
        "TorchRec, fp32": before,
        "recexport, int8, VBE, fresh process": after,
    }.items():
        best = [candidates[at].movie for at in torch.tensor(scores).topk(5).indices]
        print(f"{name:36}{area:6.4f}{microseconds:10,.0f} us  {best}")


if __name__ == "__main__":
    main()
