"""Models that make the cut between the sparse and the dense side hard."""

import dataclasses
import functools
import itertools

import torch
import torch.nn.functional as F
from batches import KEYS, ROWS, WIDTH, Requests, kjt_of
from models import DIM, MODELS, Apply, Case, Transformer, bag_collection, quantized, sequence_collection
from torch import nn
from torchrec import JaggedTensor
from torchrec.models.dlrm import DLRM

FIELDS = tuple(f"field{number}" for number in range(26))


@dataclasses.dataclass(frozen=True)
class OneTarget(Requests):
    """Each sample has one id of "user", and one of "tags"."""

    def draw(self, batch, seed=0, **shape):
        dense, kjt = super().draw(batch, seed, **shape)
        history = [bag.tolist() for bag in kjt["item"].to_dense()]
        single = [[(seed + 7 * row) % ROWS] for row in range(batch)]
        return dense, kjt_of(dict(zip(KEYS, (single, history, single[::-1]))))


def interest(self, dense, kjt):
    """The targets' row counts depend on the data, and the model takes them for the batch."""
    found = self.sparse(kjt)
    history, target = found["item"].to_padded_dense(4), torch.cat([found["user"].values(), found["tags"].values()], 1)
    attention = (history @ self.query(target)[:, :, None]).softmax(1)
    return self.head(torch.cat([dense, (attention * history).sum(1)], 1))


def longest(self, dense, kjt):
    history = self.sparse(kjt)["item"]
    padded = history.to_padded_dense()
    absent = torch.arange(padded.shape[1]) >= history.lengths()[:, None]
    scores = (self.key(padded) * self.query(dense)[:, None]).sum(-1, keepdim=True)
    return (scores.masked_fill(absent[..., None], -1e9).softmax(1) * padded).sum(1)


def last_step(self, dense, kjt):
    """An empty history gives the index -1."""
    history = self.sparse(kjt)["item"]
    steps = self.mix(history.to_padded_dense(20))
    return steps[torch.arange(steps.shape[0]), history.lengths() - 1]


def routed(self, dense, kjt):
    """The dense side chooses the ids of a second lookup."""
    pooled = self.sparse(kjt).values()
    return self.head(torch.cat([pooled, self.experts(self.router(pooled).argmax(1))], 1))


def projected_before_padding(self, dense, kjt):
    history = self.sparse(kjt)["item"]
    padded = JaggedTensor(self.project(history.values()), lengths=history.lengths()).to_padded_dense(3)
    return self.head(padded.sum(1))


def tied(self, dense, kjt):
    """Scores each row of a table that it also looks up."""
    return self.query(self.sparse(kjt)["item"]) @ self.sparse.embedding_bags["item_table"].weight.t()


def masked_attention(self, dense, kjt):
    """A square mask that is not causal, and hides whole rows."""
    history = self.sparse(kjt)["item"]
    steps = self.mix(history.to_padded_dense(4))[:, None]
    present = torch.arange(4) < history.lengths()[:, None]
    return F.scaled_dot_product_attention(steps, steps, steps, (present[:, :, None] & present[:, None])[:, None])


def unconvertible(self, dense, kjt):
    return self.head(torch.lgamma(self.first(self.sparse(kjt).values()).abs() + 1))


def mixed_dlrm():
    """26 tables, in each format that TorchRec quantizes to."""
    formats = itertools.cycle([torch.int8, torch.quint4x2, torch.float16, torch.quint2x4, torch.float32])
    model = DLRM(bag_collection(keys=FIELDS, dim=16), WIDTH, [12, 16], [20, 1])
    return quantized(model, {f"{key}_table": format for key, format in zip(FIELDS, formats)})


def _on_sequences(function, requests=None, **layers):
    def make():
        return Apply(function, sparse=sequence_collection(), **{name: nn.Linear(*io) for name, io in layers.items()})

    return Case(make, requests or Requests())


def _on_bags(function, **layers):
    def make():
        parts = {name: nn.Linear(*io) for name, io in layers.items()}
        return Apply(function, sparse=bag_collection(), experts=nn.Embedding(5, 4), **parts)

    return Case(make)


CUT_ONCE = MODELS | {
    "interest": _on_sequences(interest, OneTarget(), query=(2 * DIM, DIM), head=(WIDTH + DIM, 1)),
    "longest": _on_sequences(longest, key=(DIM, DIM), query=(WIDTH, DIM)),
    "last_step": _on_sequences(last_step, mix=(DIM, DIM)),
    "masked_attention": _on_sequences(masked_attention, mix=(DIM, DIM)),
}
CASES = CUT_ONCE | {
    "routed": _on_bags(routed, router=(3 * DIM, 5), head=(3 * DIM + 4, 1)),
    "projected_before_padding": _on_sequences(projected_before_padding, project=(DIM, DIM), head=(DIM, 1)),
    "tied": _on_bags(tied, query=(DIM, DIM)),
    "unconvertible": _on_bags(unconvertible, first=(3 * DIM, 4), head=(4, 1)),
}
LARGE = {"mixed_dlrm": Case(mixed_dlrm, Requests(FIELDS)), "long_transformer": Case(lambda: Transformer(50))}


@functools.cache
def exported(name):
    """The case, its model and its program, for tests that change none of them."""
    case = (CASES | LARGE)[name]
    model = case.build()
    return case, model, case.export(model)


def through(program, run):
    """`run`, a function of flat tensors with one result, called like the model."""
    return lambda *args: run(*program.flatten(*args))[0]
