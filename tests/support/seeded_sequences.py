"""Sequence models drawn from a seed, and checked against eager down any route.

    python tests/support/seeded_sequences.py 0 3000 --jobs 2
    python tests/support/seeded_sequences.py 17 18 --route onnx --verbose

A model has a source of padded sequences, up to three layers and a readout. Its scores get up to three masks, in any
order, spelling and strength. Its batches are padded on the right, on the left and in holes, and hold empty histories.
"""

import argparse
import functools
import gc
import math
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from natively import natively
from torch import nn
from torch.nn import functional as F
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import recexport

DIM, ROWS = 8, 30
STRONG = (-math.inf, -math.inf, torch.finfo().min, -1e30, -1e12, -(2**32) + 1, -1e9, -1e9, -1e9)
WEAK = (-65504, -1e4, -100, -5)
PASSES = ("fuse_attention", "unpad_sequences", "skip_padding", "recurrent_layers")


class History:
    """`keep` is [samples, width]. `kind` is a category for each position, and `wanted` the target's."""

    def __init__(self, model, x, keep, ids, target):
        self.x, self.keep, self.width = x, keep, x.shape[1]
        self.kind, self.wanted, self.target = ids % 3, target[:, None] % 3, model.table(target)

    @property
    def places(self):
        return torch.arange(self.width)

    @property
    def lengths(self):
        return self.keep.sum(1, keepdim=True)


def _from_ids(m, target, ids):
    return History(m, m.table(ids) + m.positions, ids != 0, ids, target)


def _from_lengths(m, target, ids, lengths):
    return History(m, m.table(ids), torch.arange(m.width) < lengths[:, None], ids, target)


def _from_vectors(m, target, ids, x, mask):
    return History(m, x, mask.bool(), ids, target)


def _from_a_collection(m, target, ids, kjt):
    seen = m.collection(kjt)["seen"]
    return History(m, seen.to_padded_dense(m.width), torch.arange(m.width) < seen.lengths()[:, None], ids, target)


def _any_width(m, target, ids):
    return History(m, m.table(ids), ids > 0, ids, target)


def _vectors(m, ids):
    """What the request holds at a padded position is anything at all."""
    x = torch.randn(*ids.shape, DIM)
    if len(ids) > 2:
        x[-1][ids[-1] == 0] = math.nan
    return x, (ids > 0).to(m.mask_type)


# Each has the model's first step, and the arguments that it takes after the targets and the padded ids.
SOURCES = {
    "ids": (_from_ids, lambda m, ids: ()),
    "lengths": (_from_lengths, lambda m, ids: [(ids > 0).sum(1)]),
    "vectors": (_from_vectors, _vectors),
    "collection": (
        _from_a_collection,
        lambda m, ids: [KeyedJaggedTensor(["seen"], ids[ids > 0], lengths=(ids > 0).sum(1))],
    ),
    "any_width": (_any_width, lambda m, ids: ()),
}

# Each is true where it keeps a score: of [samples, width] for a target, and else of [samples, heads, queries, keys].
KEY_MASKS = {
    "padding": lambda h: h.keep,
    "category": lambda h: h.kind == h.wanted,
    "other_category": lambda h: h.kind != h.wanted,
    "recent": lambda h: (h.places >= 3)[None],
}
PAIR_MASKS = {name: lambda h, mask=mask: mask(h)[:, None, None] for name, mask in KEY_MASKS.items()} | {
    "causal": lambda h: torch.ones(h.width, h.width, dtype=torch.bool).tril(),
    "past": lambda h: h.places[:, None] > h.places,
    "window": lambda h: (h.places[:, None] - h.places).abs() < 3,
    "queries": lambda h: h.keep[:, None, :, None],
    "both_padded": lambda h: (h.keep[:, :, None] & h.keep[:, None])[:, None],
    "session": lambda h: (h.kind[:, :, None] == h.kind[:, None])[:, None],
    "by_head": lambda h: (h.kind[:, None] != torch.arange(2)[:, None])[:, :, None],
}
# Each takes the scores, the mask and a constant.
SPELLINGS = {
    "fill": lambda s, keep, c: s.masked_fill(~keep, c),
    "fill_zero": lambda s, keep, c: s.masked_fill(keep.float() == 0, c),
    "where": lambda s, keep, c: torch.where(keep, s, torch.ones_like(s) * c),
    "add": lambda s, keep, c: s + torch.where(keep, 0.0, float(c)),
    "add_filled": lambda s, keep, c: torch.zeros_like(keep, dtype=s.dtype).masked_fill(~keep, c) + s,
    "add_product": lambda s, keep, c: s + (1.0 - keep.float()) * max(c, -1e30),
    "subtract": lambda s, keep, c: s - (~keep) * -float(max(c, -1e30)),
    "blend": lambda s, keep, c: s * keep + ~keep * float(max(c, -1e30)),
    "log": lambda s, keep, c: s + keep.float().log(),
    "multiply": lambda s, keep, c: s * keep,
}
BETWEEN = {
    "scale": lambda m, h, s: s / math.sqrt(DIM),
    "sharpen": lambda m, h, s: s * 1.5,
    "bias": lambda m, h, s: s + m.bias[h.places],
    "cap": lambda m, h, s: 5 * (s / 5).tanh(),
    "floor": lambda m, h, s: s.clamp(min=torch.finfo().min),
}


class Part(NamedTuple):
    name: str
    run: object


class Draw(random.Random):
    """The choices behind one model."""

    def pick(self, table, *likely):
        name = self.choice([*table, *likely])
        return Part(name, table[name])

    def constant(self):
        return self.choice(STRONG if self.random() < 0.8 else WEAK)

    def masks(self, table, heads=1):
        table = {name: mask for name, mask in table.items() if name != "by_head" or heads == 2}
        likely = ["padding"] * 5 + ["causal"] * 4 * ("causal" in table)
        return [self.pick(table, *likely) for _ in range(self.choice([1, 1, 2, 2, 2, 3]))]

    def bias(self, masks):
        """The masks as one tensor to add."""
        numbers = [float(self.constant()) for _ in masks]
        return Part(
            " + ".join(f"{mask.name} {number:g}" for mask, number in zip(masks, numbers)),
            lambda h: sum(torch.where(mask.run(h), 0.0, number) for mask, number in zip(masks, numbers)),
        )

    def masking(self, table, heads=1):
        """What is done to scores, as steps in any order."""
        masks, usual, steps = self.masks(table, heads), self.constant(), []
        if len(masks) > 1 and self.random() < 0.15:
            masks = [both(masks[:2]), *masks[2:]]
        if len(masks) > 1 and self.random() < 0.15:
            bias, masks = self.bias(masks[:2]), masks[2:]
            steps.append(Part(f"add({bias.name})", lambda m, h, s: s + bias.run(h)))
        for mask in masks:
            how, number = self.pick(SPELLINGS, "fill", "fill", "add"), self.choice([usual, self.constant()])
            run = lambda m, h, s, how=how, mask=mask, number=number: how.run(s, mask.run(h), number)  # noqa: E731
            steps.append(Part(f"{how.name}({mask.name} {number:g})", run))
        steps += [self.pick(BETWEEN, "scale", "scale", "bias") for _ in range(self.choice([0, 1, 1, 2]))]
        self.shuffle(steps)
        return in_turn(steps)

    def softmax(self, table, heads=1):
        mask = self.masks(table, heads)[0]
        after = self.pick(
            {
                "": lambda h, w: w,
                f"times {mask.name}": lambda h, w: w * mask.run(h),
                f"zero unless {mask.name}": lambda h, w: w.masked_fill(~mask.run(h), 0),
                "nan_to_num": lambda h, w: w.nan_to_num(),
            },
            *[""] * 6,
        )
        last = Part(f"softmax {after.name}".strip(), lambda m, h, s: after.run(h, s.softmax(-1)))
        return in_turn([self.masking(table, heads), last])


def in_turn(parts):
    return Part(
        ", ".join(part.name for part in parts),
        lambda m, h, x: functools.reduce(lambda x, part: part.run(m, h, x), parts, x),
    )


def both(masks):
    return Part(
        " & ".join(mask.name for mask in masks),
        lambda h: functools.reduce(torch.logical_and, [mask.run(h) for mask in masks]),
    )


def _attend(name, heads, mix):
    def run(m, h, x):
        query, key, values = m.qkv(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return x + mix(m, h, query, key, values).transpose(1, 2).flatten(2)

    return Part(name, run)


def attention(draw, model):
    weigh = draw.softmax(PAIR_MASKS, heads := draw.choice([1, 2]))
    return _attend(f"attention[{weigh.name}]", heads, lambda m, h, q, k, v: weigh.run(m, h, q @ k.mT) @ v)


def hstu(draw, model):
    masks, number = draw.masks(PAIR_MASKS, heads := draw.choice([1, 2])), draw.constant()
    hows = {
        "times": lambda h, s: functools.reduce(lambda w, mask: w * mask.run(h), masks, F.silu(s) / 8),
        "where": lambda h, s: torch.where(both(masks).run(h), F.silu(s), 0) / 8,
        "by_length": lambda h, s: F.silu(s) * both(masks).run(h) / h.lengths[..., None, None],
        "softmax_by_hand": lambda h, s: (weights := s.exp() * both(masks).run(h)) / weights.sum(-1, True),
        f"sigmoid {number:g}": lambda h, s: s.masked_fill(~both(masks).run(h), number).sigmoid() / 8,
        f"silu {number:g}": lambda h, s: F.silu(s + torch.where(both(masks).run(h), 0.0, float(number))) / 8,
    }
    how = draw.pick(hows, "times")
    return _attend(f"hstu[{how.name} {both(masks).name}]", heads, lambda m, h, q, k, v: how.run(h, q @ k.mT) @ v)


def sdpa(draw, model):
    masks = draw.masks(PAIR_MASKS, heads := draw.choice([1, 2]))
    mask = draw.choice([both(masks), draw.bias(masks), Part("is_causal", lambda h: None)])
    is_causal = mask.name == "is_causal"
    mix = lambda m, h, *qkv: F.scaled_dot_product_attention(*qkv, mask.run(h), is_causal=is_causal)  # noqa: E731
    return _attend(f"sdpa[{mask.name}]", heads, mix)


def _masks_of_a_module(draw):
    """A mask of keys and one of pairs, as torch's modules take them. One may be None."""
    keys = draw.pick(KEY_MASKS, *["padding"] * 8)
    keys = Part(keys.name, lambda h, run=keys.run: run(h).expand_as(h.keep))
    pairs = draw.pick({name: PAIR_MASKS[name] for name in ("causal", "past", "window")}, "causal", "causal")
    is_added = draw.random() < 0.4
    found = [
        draw.bias([mask]) if is_added else Part(mask.name, lambda h, mask=mask: ~mask.run(h)) for mask in (keys, pairs)
    ]
    if draw.random() < 0.4:
        found[draw.randrange(2)] = Part("none", lambda h: None)
    return found


def multihead(draw, model):
    model.multihead = nn.MultiheadAttention(DIM, 2, batch_first=True)
    (keys, pairs), need_weights = _masks_of_a_module(draw), draw.random() < 0.6
    return Part(
        f"multihead[{keys.name}, {pairs.name}, {need_weights=}]",
        lambda m, h, x: x + m.multihead(x, x, x, keys.run(h), need_weights, pairs.run(h))[0],
    )


def encoder(draw, model):
    layer = nn.TransformerEncoderLayer(DIM, 2, DIM, batch_first=True)
    model.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    keys, pairs = _masks_of_a_module(draw)
    return Part(f"encoder[{keys.name}, {pairs.name}]", lambda m, h, x: m.encoder(x, pairs.run(h), keys.run(h)))


def gru(draw, model):
    both_ways = draw.random() < 0.3
    model.gru = nn.GRU(DIM, DIM // (1 + both_ways), batch_first=True, bidirectional=both_ways)
    return Part("gru", lambda m, h, x: m.gru(x)[0])


def by_position(draw, model):
    mask = draw.masks(KEY_MASKS)[0]
    hows = {
        "zeroed": lambda m, h, x: (x + m.out(x).relu()) * mask.run(h)[..., None],
        "filled": lambda m, h, x: m.out(x).masked_fill(~mask.run(h)[..., None], 0.5),
        "mended": lambda m, h, x: m.out(x.nan_to_num()),
        "centred": lambda m, h, x: m.out(x - (x * h.keep[..., None]).sum(1, True) / h.lengths[..., None]),
    }
    how = draw.pick(hows, "zeroed")
    return Part(f"{how.name}[{mask.name}]", how.run)


def target_attention(draw, model):
    """As in DIN, with a softmax or without."""
    mask = both(draw.masks(KEY_MASKS))
    gate = Part(f"sigmoid times {mask.name}", lambda m, h, s: s.sigmoid() * mask.run(h))
    weigh, by_product = draw.choice([gate, *[draw.softmax(KEY_MASKS)] * 5]), draw.random() < 0.5

    def run(m, h, x):
        weights = weigh.run(m, h, m.score(m.out(x * h.target[:, None]).tanh())[..., 0])
        return torch.bmm(weights[:, None], x)[:, 0] if by_product else (weights[..., None] * x).sum(1)

    return Part(f"target_attention[{weigh.name}]", run)


def pooled(draw, model):
    mask, number = draw.masks(KEY_MASKS)[0], draw.constant()
    hows = {
        "mean": lambda m, h, x: (m.out(x) * mask.run(h)[..., None]).sum(1) / h.lengths.clamp(min=1),
        "weighted": lambda m, h, x: torch.bmm((mask.run(h) / h.lengths)[:, None], x),
        "chosen": lambda m, h, x: torch.where(mask.run(h)[..., None], m.out(x), 0).sum(1),
        f"max {number:g}": lambda m, h, x: x.masked_fill(~mask.run(h)[..., None], number).amax(1),
    }
    how = draw.pick(hows, "mean")
    return Part(f"{how.name}[{mask.name}]", how.run)


def picked(draw, model):
    """Most of these can read padding."""
    hows = {
        "at_the_length": lambda m, h, x: x[torch.arange(x.shape[0]), h.lengths[:, 0] - 1],
        "last": lambda m, h, x: x[:, -1],
        "first": lambda m, h, x: x[:, 0],
        "unmasked_mean": lambda m, h, x: x.mean(1),
        "selected": lambda m, h, x: m.out(x[h.keep]),
        "whole": lambda m, h, x: x,
    }
    return draw.pick(hows, "last", "at_the_length")


class RandomSequences(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = Draw(seed)
        torch.manual_seed(seed)
        self.width, self.mask_type = draw.choice([6, 9, 12, 20, 40]), draw.choice([torch.bool, torch.long, torch.float])
        self.source = draw.pick(SOURCES, *["ids"] * 4, "lengths")
        self.table = nn.Embedding(ROWS, DIM, padding_idx=draw.choice([0, None]))
        if self.source.name == "collection":
            self.collection = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, name="t", feature_names=["seen"])])
        self.positions, self.bias = nn.Parameter(torch.randn(self.width, DIM)), nn.Parameter(torch.randn(self.width))
        self.qkv, self.out, self.score = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM), nn.Linear(DIM, 1)
        kinds = [*[attention] * 7, hstu, hstu, sdpa, sdpa, multihead, encoder, gru, by_position, by_position]
        layers = draw.choices(kinds, k=draw.choices(range(4), [6, 10, 5, 1])[0])
        readouts = [target_attention, pooled, pooled, picked, picked] if layers else [*[target_attention] * 7, pooled]
        self.steps = in_turn([make(draw, self) for make in (*layers, draw.choice(readouts))])
        self.eval()

    def __str__(self):
        return f"{self.source.name} of {self.width}: {self.steps.name}"

    def forward(self, *inputs):
        history = self.source.run[0](self, *inputs)
        return self.steps.run(self, history, history.x)

    def batch(self, paddings, width=None):
        """`paddings` has a name for each sample."""
        width = width or self.width
        places, rows = torch.arange(width), []
        for padding in paddings:
            length = torch.randint(1, width, ())
            keep = {
                "right": places < length,
                "left": places >= length,
                "holes": torch.rand(width) < 0.5,
                "one": places == length,
                "empty": places < 0,
                "full": places >= 0,
            }
            rows.append(torch.randint(1, ROWS, (width,)) * keep[padding])
        ids = torch.stack(rows)
        return torch.randint(1, ROWS, (len(ids),)), ids, *self.source.run[1](self, ids)

    def example(self):
        return self.batch(["full", "right", "right", "right", "full"])

    def dynamic_shapes(self):
        varying = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        return {"inputs": (None, varying)} if self.source.name == "any_width" else None

    def batches(self):
        width = self.width - 2 if self.source.name == "any_width" else None
        yield self.batch(["right", "left", "holes", "one", "empty", "full"] * 2 + ["left"])
        yield self.batch(["empty"])
        yield self.batch(["left", "right"], width)


def _flat(program, run):
    return lambda *batch: torch.utils._pytree.tree_leaves(run(*program.flatten(*batch)))[0]


def _by_a_file(program, name, save, opener):
    import artifacts

    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, name))
        return _flat(program, getattr(artifacts, opener)(path)[0])


def _by_dynamo(model):
    torch.compiler.reset()
    return torch.compile(model, backend="recexport", dynamic=True)


# Each gives a function of a batch.
ROUTES = {
    "native": natively,
    "portable": lambda p: p.portable(),
    "torchscript": lambda p: _by_a_file(p, "model.pt", p.portable().save_torchscript, "open_torchscript"),
    "onnx": lambda p: _by_a_file(p, "model.onnx", p.portable().save_onnx, "open_onnx"),
    "aoti": lambda p: _by_a_file(p, "model.pt2", p.portable().compile().save, "open_package"),
    "compile": None,
}


def check(seed, route="native"):
    """Raises if the seed's model differs from eager. Returns what `explain()` says on the native route."""
    model = RandomSequences(seed)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "(?s).*self-check")
        if route == "compile":
            run = _by_dynamo(model)
        else:
            run = ROUTES[route](recexport.export(model, model.example(), dynamic_shapes=model.dynamic_shapes()))
        for batch in model.batches():
            with torch.enable_grad():  # or torch's modules take a fast path, which has other results on padding
                want = model(*batch).detach()
            # A score that is added to -1e4 keeps three decimals.
            torch.testing.assert_close(
                run(*batch), want, rtol=2e-3, atol=3e-3, equal_nan=True, msg=f"seed {seed}, {model}\n".__add__
            )
    return run.explain() if route == "native" else ""


def _outcome(seed, route):
    """The seed, its failure if any, what fired, and the seconds of CPU that it took."""
    torch.set_num_threads(1)
    start, failure, report = time.process_time(), None, ""
    try:
        report = check(seed, route)
    except Exception:
        failure = traceback.format_exc()
    fired = [name for name in PASSES if f"{name} x" in report] + ["partly in torch"] * ("In torch" in report)
    return seed, failure, fired, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, help="the first seed that is not run")
    parser.add_argument("--route", choices=ROUTES, default="native")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print each failure whole")
    given = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    seeds, failed, counts, seconds = range(given.first, given.end), [], Counter(), 0
    # A process is replaced now and then, since torch's caches only grow.
    with multiprocessing.get_context("fork").Pool(given.jobs, maxtasksperchild=200) as pool:
        for seed, failure, fired, spent in pool.imap_unordered(functools.partial(_outcome, route=given.route), seeds):
            counts.update(fired)
            seconds += spent
            if failure:
                failed.append(seed)
                summary = re.findall(r"^[\w.]+(?:Error|Exception|Warning)\b.*", failure, re.MULTILINE)[-1:]
                print(f"seed {seed}: {RandomSequences(seed)}\n  {failure if given.verbose else summary}", flush=True)
    print(f"{len(seeds)} models by {given.route}, {seconds / max(len(seeds), 1):.2f} s of CPU each; {dict(counts)}")
    print(f"{len(failed)} failed: {sorted(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
