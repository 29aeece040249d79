"""`f(cat([history, candidate]))` -> `cat([f(history), f(candidate)])` for a history that each candidate repeats.

It holds for each call that maps the positions, for scans, and for attention under a mask that hides the candidate
from the history. `repeat_late` and `expand_late` then compute the history's part once.

Under a finite mask such as -1e9, a padded position whose keys are all masked does see the candidate. The original calls
then stay, for those positions alone, and `unpad_sequences` computes them only where they can reach a result.
"""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.table import SOFTMAXES, is_reshape
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.loops import Loop, exactly_over, laid_over, loops_of, loops_over, pieces_of, product
from recexport.ir.nodes import (
    ancestors,
    argument,
    arguments,
    cat_dim,
    is_call,
    is_tensor,
    operand,
    outputs_of,
    parts_of,
    rank_of,
    shape_of,
    value,
)
from recexport.ir.parts import (
    Parts,
    Span,
    Spans,
    joined,
    loop_in_operand,
    loop_in_result,
    repeats_of,
    sliced,
    tensor_operands,
    viewed,
)
from recexport.ir.patterns import Miss, note_miss
from recexport.ir.recurrent import RECURRENT
from recexport.ir.rows import Rowwise
from recexport.ir.tokens import numbered
from recexport.ir.views import Size, symbolic_dims
from recexport.passes.optimize import expand_late
from recexport.passes.sequences.attention.causal import KeyPadding, causality
from recexport.passes.sequences.attention.find import ATTENTIONS, attention_at, roles_of, spelled_out
from recexport.passes.sequences.attention.skipping import AttentionParts
from recexport.passes.sequences.attention.triangles import compare_positions
from recexport.passes.sequences.masks.bounds import LARGEST_SCORE
from recexport.passes.sequences.masks.logits import key_masks
from recexport.passes.sequences.masks.terms import KEY, QUERY, SAMPLE, parts_of_term

aten = torch.ops.aten
_LAYERS = (*ATTENTIONS, aten.linear.default, aten.layer_norm.default, torch.ops.recexport.row_lookup.default)
_SCANS = (aten.cumsum.default, aten.cumprod.default)


class _Prefix(NamedTuple):
    """The first `length` iterations of a loop over positions, which are the same for `copies` candidates."""

    loop: Loop
    length: Size
    copies: Size

    @property
    def spans(self) -> Spans:
        return Span(self.loop, 0, self.length), Span(self.loop, self.length, self.loop.size - self.length)


class _Padding(NamedTuple):
    """A value's shared prefix is right only at the positions that these masks keep."""

    masks: KeyPadding
    samples: Loop
    positions: Loop

    def carried(self, node: fx.Node, x: fx.Node) -> "_Padding | None":
        """The same in the result of a call that reads `x`, if it keeps samples and positions apart."""
        samples, positions = (loop_in_result(node, x, loop) for loop in (self.samples, self.positions))
        return _Padding(self.masks, samples, positions) if samples and positions else None

    def chosen(self, build: Builder, shared: fx.Node, original: fx.Node, biases: Iterable[fx.Node]) -> fx.Node:
        """`shared` where it is right, which is nowhere if one of these biases holds a mask."""
        shape, grid = shape_of(original), (self.samples.size, self.positions.size)
        # Only a mask with a value for each position makes `unpad_sequences` skip any.
        everywhere = build.call(aten.ge.Scalar, numbered(build, grid, original), 0)
        kept = key_masks(build, list(self.masks), grid).kept if self.masks else everywhere
        for x in sorted(biases):
            is_ordinary = build.call(
                aten.le.Scalar, build.call(aten.abs.default, build.cast(x, torch.float32)), LARGEST_SCORE
            )
            kept = build.call(aten.logical_and.default, kept, build.call(aten.all.default, is_ordinary))
        if (pieces := pieces_of(shape, (self.samples, self.positions))) is None:
            raise CannotBuild
        return build.call(aten.where.self, laid_over(build, kept, pieces, shape), shared, original)


def _dimension(x: fx.Node, dim: int) -> Loop | None:
    return next(iter(loops_over(x, [dim % rank_of(x)])), None)


class _Prefixes:
    """Finds the values that have a shared prefix."""

    def __init__(self, build: Builder, fixed: set[str]) -> None:
        self._build, self._fixed, graph = build, fixed, build.graph
        has_users = any(graph.calls(torch.ops.recexport.distinct_samples.default))
        self._by_user = expand_late.repeated(graph, Rowwise(graph)) if has_users else {}
        self.of: dict[fx.Node, list[_Prefix]] = defaultdict(list)
        self.padding: dict[fx.Node, _Padding] = {}
        self.biases: dict[fx.Node, frozenset[fx.Node]] = {}  # of each attention
        self.attentions: dict[fx.Node, Collection[fx.Node]] = {}  # each with the nodes between its products
        self.gains: set[fx.Node] = set()  # those whose prefixes come from a layer
        for node in graph.nodes:
            if node.op != "call_function" or not is_tensor(node) or node in build.constants:
                continue
            operands = tensor_operands(node)
            if build.unranked.isdisjoint([node, *operands]):
                found = self._with_padding(node, operands, [*self._starts(node), *self._passed_on(node, operands)])
                self.of[node] = list(dict.fromkeys(found or self._of_attention(node)))
            if self.of[node] and (is_call(node, *_LAYERS) or not self.gains.isdisjoint(operands)):
                self.gains.add(node)

    def _copies(self, x: fx.Node) -> list[Size]:
        return [shape_of(self._by_user[x])[0]] if x in self._by_user else [loop.size for loop in repeats_of(x)]

    def _differs(self, x: fx.Node, copies: Size) -> bool:
        has_candidates = any(exactly_over(size, copies) for size in shape_of(x))
        return has_candidates and x not in self._build.constants and copies not in self._copies(x)

    def _starts(self, node: fx.Node) -> Iterator[_Prefix]:
        if not is_call(node, aten.cat.default) or (loop := _dimension(node, cat_dim(node))) is None:
            return
        parts = [part for part in parts_of(node) if rank_of(part) == rank_of(node)]
        for copies in self._copies(parts[0])[:1]:
            # `expand_late` moves only what comes from a user's features.
            ends = [
                self._differs(part, copies) or (parts[0] in self._by_user) > (part in self._by_user) for part in parts
            ]
            shared = parts[: ends.index(True) if any(ends) else 0]
            length = sum(shape_of(part)[cat_dim(node)] for part in shared)
            # A few tokens, or a learned one, do not pay for the rest being computed apart.
            is_long = not isinstance(length, int) or (isinstance(loop.size, int) and 2 * length >= loop.size)
            if is_long and any(viewed(part) not in self._build.constants for part in shared):
                yield _Prefix(loop, length, copies)

    def _passed_on(self, node: fx.Node, operands: list[fx.Node]) -> Iterator[_Prefix]:
        def fits(x: fx.Node, prefix: _Prefix) -> bool:
            inner = loop_in_operand(node, x, prefix.loop)
            return bool(inner and (prefix._replace(loop=inner) in self.of[x] or not self._differs(x, prefix.copies)))

        for x, prefix in [(each, prefix) for each in operands for prefix in self.of[each]]:
            if is_reshape(node):
                yield from _reshaped(node, prefix)
            elif is_call(node, *_SCANS) and prefix.loop == _dimension(node, argument(node, "dim")):
                yield prefix
            elif loop := loop_in_result(node, x, prefix.loop):
                own = prefix._replace(loop=loop)
                yield from [own] * all(fits(each, own) for each in operands)

    def _with_padding(self, node: fx.Node, operands: list[fx.Node], found: list[_Prefix]) -> list[_Prefix]:
        """Those of the node's prefixes that are wrong nowhere but at its operands' padding."""
        if not (paddings := {self.padding[x].carried(node, x) for x in operands if x in self.padding}):
            return found
        if (own := paddings.pop()) is None or paddings:
            return []
        if found := [each for each in found if each.loop == own.positions]:
            self.padding[node] = own
        return found

    def _padding_before(self, found: AttentionParts) -> KeyPadding:
        """The masks of the padding in attention's operands, which must lie along its own samples and positions."""
        operands = {x.node for x in (found.query, found.key, found.values)}
        loads = [
            part.source.node for term in (found.logits, found.after) for part in parts_of_term(term) if part.source
        ]
        masks = {self.padding[x].masks for x in operands & self.padding.keys()} - {()}
        if len(masks) > 1 or (self.padding and any(ancestors(x) & self.padding.keys() for x in loads)):
            raise CannotBuild
        for x, role in ((found.query, QUERY), (found.key, KEY), (found.values, KEY)):
            own = self.padding.get(x.node)
            if own and ((own.samples,), (own.positions,)) != (x.loops[SAMPLE], x.loops[role]):
                raise CannotBuild
        return next(iter(masks), ())

    def _of_attention(self, node: fx.Node) -> list[_Prefix]:
        if not is_call(node, *ATTENTIONS) or not any(self.of[x] for x in tensor_operands(node)):
            return []
        self._build.visit(node)
        try:
            if (found := attention_at(self._build, node)) is None:
                return []
            shared = [
                {each[1:] for each in self.of[x.node] if (each.loop,) == x.loops[role]}
                for x, role in ((found.query, QUERY), (found.key, KEY), (found.values, KEY))
            ]
            loop, samples = _dimension(node, -2), roles_of(node, found.values.node)[SAMPLE]
            for length, copies in set.intersection(*shared):
                proof = causality(self._build, found, length, self._fixed, self._padding_before(found))
                if loop is None or proof is None:
                    continue
                is_padded = any(x.node in self.padding for x in (found.query, found.key, found.values))
                if not (has_exceptions := is_padded or proof.padding or proof.biases) or len(samples) == 1:
                    self.padding |= {node: _Padding(proof.padding, samples[0], loop)} if has_exceptions else {}
                    self.biases[node] = proof.biases
                    self.attentions[node] = found.chain
                    return [_Prefix(loop, length, copies)]
        except Miss as miss:
            note_miss(node, share_prefixes.__name__, str(miss))
        except CannotBuild:
            pass
        return []


def _reshaped(node: fx.Node, prefix: _Prefix) -> Iterator[_Prefix]:
    """A reshape may divide the loop, as when joined embeddings become tokens. The prefix is then of the outer part."""
    pieces = pieces_of(shape_of(node), (prefix.loop,))
    if pieces and (length := exactly_over(prefix.length, product(piece.size for piece in pieces[1:]))):
        yield _Prefix(loops_of(shape_of(node), pieces[:1])[0], length, prefix.copies)


class _PrefixParts(Parts):
    """Builds the prefix of a value and the rest of it, each from the parts of its operands that it can see."""

    def __init__(self, build: Builder, prefixes: _Prefixes) -> None:
        super().__init__(build, self._is_recomputed)
        self._prefixes = prefixes
        self._pairs: dict[fx.Node, _Prefix] = {}  # attention's scores and weights, with the prefix of their keys

    def _is_recomputed(self, node: fx.Node, spans: Spans) -> bool:
        if node in self._pairs or any(each.loop == span.loop for each in self._prefixes.of[node] for span in spans):
            return True
        # A mask or a bias for each pair has a prefix only along its keys and its queries together.
        is_computed = node.op == "call_function" and node not in self.build.constants and not is_call(node, *_LAYERS)
        return len(spans) > 1 and is_computed

    def _computed(self, node: fx.Node, spans: Spans) -> fx.Node | None:
        if node in self._prefixes.attentions and len(spans) == 1 and spans[0] in self._prefixes.of[node][0].spans:
            return self._of_attention(node, spans[0])
        if node in self._pairs and is_call(node, *SOFTMAXES):
            return self._of_softmax(node, spans)
        if is_call(node, *_SCANS) and [span[:2] for span in spans] == [(_dimension(node, argument(node, "dim")), 0)]:
            return self.build.call_like(node, {operand(node): self.of(operand(node), spans)})
        return super()._computed(node, spans)

    def _of_attention(self, node: fx.Node, queries: Span) -> fx.Node:
        build, (prefix,) = self.build, self._prefixes.of[node]
        spelled = spelled_out(build, node)
        if (found := attention_at(build, spelled)) is None:
            raise CannotBuild
        self._pairs |= dict.fromkeys(found.chain, prefix)
        weights, values = operand(spelled, "self"), operand(spelled, "other")

        def along(x: fx.Node, dim: int, span: Span) -> Span:
            if (loop := _dimension(x, dim)) is None:
                raise CannotBuild
            return span._replace(loop=loop)

        terms = [
            build.call(
                aten.matmul.default,
                self.of(weights, (along(weights, -2, queries), along(weights, -1, keys))),
                self.of(values, (along(values, -2, keys),)),
            )
            for keys in prefix.spans[: 1 if queries.start == 0 else 2]
        ]
        return functools.reduce(functools.partial(build.call, aten.add.Tensor), terms)

    def _of_softmax(self, node: fx.Node, spans: Spans) -> fx.Node:
        """The prefix's queries see only its keys. The others see all."""
        build, (queries, keys), dim = self.build, spans, argument(node, "dim")
        seen = self._pairs[node]._replace(loop=keys.loop).spans[: 1 if queries.start == 0 else 2]
        logits = build.cat([self.of(operand(node), (queries, each)) for each in seen], dim)
        weights = build.call_like(node, {operand(node): logits})
        loop = _dimension(weights, dim)
        return sliced(build, weights, (keys._replace(loop=loop),)) if loop and len(seen) > 1 else weights


def _scan_apart(parts: Parts, layer: fx.Node, prefixes: _Prefixes) -> bool:
    """Has a recurrent layer run over the prefix, and then over the rest from the state that the prefix leaves."""
    x, hx, dim = operand(layer, "input"), argument(layer, "hx"), int(argument(layer, "batch_first"))
    prefix = next((each for each in prefixes.of[x] if each.loop == _dimension(x, dim)), None)
    # A length that varies may be 0, which the layer would refuse.
    if (
        prefix is None
        or x in prefixes.padding
        or symbolic_dims((prefix.loop.size,))
        or any(map(arguments(layer).get, ("bidirectional", "train")))
    ):
        return False
    build, steps = parts.build, list[fx.Node]()
    build.like = layer
    for span in prefix.spans:
        assert callable(layer.target)
        found = build.call(layer.target, *(arguments(layer) | {"input": parts.of(x, (span,)), "hx": hx}).values())
        each_step, *states = (build.call(operator.getitem, found, at) for at in range(len(value(layer))))
        steps, hx = [*steps, each_step], states[0] if is_tensor(hx) else states
    for at, user in outputs_of(layer).items():
        user.replace_all_uses_with(states[at - 1] if at else build.cat(steps, dim))
    return True


def share_prefixes(graph: Graph, fixed: set[str]) -> int:
    """Computed the positions of a repeated history apart from those of the candidate."""
    if not any(_Prefixes(Builder(graph), set()).of.values()):
        return 0
    compare_positions(graph)
    prefixes = _Prefixes(Builder(graph), fixed)
    parts, wholes = _PrefixParts(build := Builder(graph), prefixes), {}
    in_parts = prefixes.gains.union(*prefixes.attentions.values())
    needed_whole = {node for node in prefixes.gains if not in_parts.issuperset(node.users)}
    try:
        # Each in turn, since recursion from the last would go as deep as the model.
        for node in [node for node in graph.nodes if node in prefixes.gains]:
            build.like, spans = node, prefixes.of[node][0].spans
            both = [parts.of(node, (span,)) for span in spans]
            if node in needed_whole:
                whole, padding = joined(build, both, shape_of(node), spans), prefixes.padding.get(node)
                biases = {x for each in ancestors(node) for x in prefixes.biases.get(each, ())}
                wholes[node] = padding.chosen(build, whole, node, biases) if padding else whole
    except CannotBuild:
        note_miss(node, share_prefixes.__name__, "its sizes do not divide into the history and the candidate")
        wholes = {}
    scans = 0
    for layer in graph.calls(*RECURRENT):
        with contextlib.suppress(CannotBuild):
            scans += _scan_apart(parts, layer, prefixes)
    for old, new in wholes.items():
        for user in old.users.keys() - ancestors(new):
            user.replace_input_with(old, new)
    graph.prune()
    graph.sort()
    return len(wholes) + scans
