"""The attention operator. Its kernel is written for its `PairFormulas`, as a few functions around `attend`."""

import functools
import hashlib
import json
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from torch.library import triton_op, wrap_triton

from recexport.ops.formulas import PairFormulas
from recexport.ops.gpu.attention import QUERIES

MOST_DEPTH = 128  # of a head, so that its blocks fit any GPU's shared memory
_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_BOTH = {name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()}
_OF_BOTH |= {name: f"({{0}} {sign} {{1}}).to(tl.float32)" for name, sign in _COMPARISONS.items()}
_OF_BOTH |= {"copy": "{0}", "abs": "tl.abs({0})", "where": "tl.where({0} != 0, {1}, {2})"}
# On a GPU, dividing integers rounds towards zero, and dividing by zero does not trap.
_IS_ROUNDED_UP = "(({0} % {1} != 0) & (({0} < 0) != ({1} < 0))).to(tl.int64)"
FUNCTIONS = {
    "float32": _OF_BOTH
    | {name: f"tl.{name}({{0}})" for name in ("exp", "log", "log2", "erf", "sin", "cos", "floor", "ceil")}
    | {name: f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)" for name in ("maximum", "minimum")}
    | {
        "cast": "{0}.to(tl.int64)",
        "sqrt": "tl.sqrt_rn({0})",  # rounded as torch does, since a bucket may depend on the last bit
        "div": "tl.div_rn({0}, {1})",
        "muladd": "{0} * {1} + {2}",
        "relu": "tl.where({0} < 0, 0.0, {0})",
        "prelu": "tl.where({0} > 0, {0}, {0} * {1})",
        "sigmoid": "1 / (1 + tl.exp(-{0}))",
        "silu": "{0} / (1 + tl.exp(-{0}))",
        "tanh": "2 / (1 + tl.exp(-2 * {0})) - 1",
        "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067812))",
        "gelu_tanh": "{0} / (1 + tl.exp({0} * (-1.59576912 - 0.0713548163 * {0} * {0})))",
    },
    "int64": _OF_BOTH
    | {name: f"tl.{name}({{0}}, {{1}})" for name in ("maximum", "minimum")}
    | {name: f"{{0}} {sign} {{1}}" for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))}
    | {"cast": "{0}.to(tl.float32)", "trunc_div": "{0} // {1}", "fmod": "{0} % {1}"}
    | {"floor_div": "{0} // {1} - " + _IS_ROUNDED_UP, "remainder": "{0} % {1} + {1} * " + _IS_ROUNDED_UP},
}
_LOWEST = torch.finfo(torch.float32).min
_ROLES = ("sample", "head", "columns", "rows")
_NAMED = ("query", "query_index", "key", "key_index", "values", "values_index", "query_places", "key_places")


class Form(NamedTuple):
    """All that an attention kernel is compiled for."""

    formulas: str
    # For each tensor that the formulas read: its value if it is a scalar, or else which of its four dimensions vary.
    tensors: list[float | list[bool]]
    precision: str  # of the products, as `tl.dot` names it

    def dumps(self) -> str:
        return json.dumps(self)


def has_kernel(formulas: PairFormulas) -> bool:
    instructions = (each for program in formulas.programs.values() for each in program["instructions"])
    return all(each["function"] in FUNCTIONS[each["in"]] for each in instructions if each["kind"] == "function")


def _number(number: float, dtype: str) -> str:
    if dtype == "int64":
        return f"tl.full([1, 1], {int(number)}, tl.int64)"
    bits = np.float32(number).view(np.int32)
    return f"tl.full([1, 1], {bits}, tl.int32).to(tl.float32, bitcast=True)"


def _lines(program: dict[str, Any], form: Form, heads: int, depths: Sequence[int]) -> Iterator[str]:
    """A Triton expression for each instruction. `depths` has the last size of each tensor that is passed."""
    passed = [at for at, each in enumerate(form.tensors) if isinstance(each, list)]
    for each in program["instructions"]:
        operands = [f"v{at}" for at in each["operands"]]
        if each["kind"] == "score":
            yield "score"
        elif each["kind"] == "function":
            yield FUNCTIONS[each["in"]][each["function"]].format(*operands)
        elif not isinstance(varies := form.tensors[each["tensor"]], list):
            yield _number(varies, each["in"])
        else:
            at, place = passed.index(each["tensor"]), "tl.zeros([1, 1], tl.int64)"
            for role, size, is_own in zip(_ROLES, (1, heads, "keys", "queries"), varies):
                place = f"({place} * {size} + {role})" if is_own else place
            if each["kind"] == "load":
                yield f"tl.load(tensors[{at}] + {place}).to(tl.{each['in']})"
            else:  # clamped, since the stage's check of the index is read only after the kernel has run
                index, size = operands[0], depths[at]
                index = f"tl.where({index} < 0, {index} + {size}, {index})" if each["wraps"] else index
                yield f"tl.load(tensors[{at}] + {place} * {size} + tl.minimum(tl.maximum({index}, 0), {size - 1}))"


def _source(form: Form, given: Sequence[str], sizes: tuple[int, int, int], depths: Sequence[int]) -> str:
    """The kernel's source. `given` names its arguments, less the formulas'. `sizes` are the heads and both depths."""
    formulas = PairFormulas.parse(form.formulas)
    text = ["import triton", "import triton.language as tl", "from recexport.ops.gpu.attention import attend"]
    identity = {"instructions": [{"kind": "score", "operands": []}]}
    for name, program in ({"logits": identity, "keeps": identity} | formulas.programs).items():
        lines = [f"    v{at} = {line}" for at, line in enumerate(_lines(program, form, sizes[0], depths))]
        text += ["@triton.jit", f"def {name}(tensors, {', '.join(_ROLES)}, keys, queries, score):", *lines]
        text.append(f"    return v{len(lines) - 1}")

    def named(*names: str) -> str:
        return ", ".join(name if name in (*given, *formulas.programs) else "None" for name in names)

    tensors, (heads, depth, values_depth) = [f"tensor{at}" for at in range(len(depths))], sizes
    columns = [f"tl.arange(0, {max(triton.next_power_of_2(size), 16)})" for size in (depth, depth, values_depth)]
    arguments = [
        *(f"({named(name, f'{name}_index')}, {own})" for name, own in zip(("query", "key", "values"), columns)),
        f"({named('query_places', 'query_offsets')}, queries)",
        f"({named('key_places', 'key_offsets')}, keys)",
        f"({''.join(f'{name}, ' for name in tensors)}out,)",  # never empty
        f"logits, keeps, {named('after', 'unmasked')}",
        *map(repr, (formulas.softmax, formulas.floor or _LOWEST, heads, depth, values_depth, form.precision)),
    ]
    text += ["@triton.jit", f"def attention_kernel({', '.join(['out', *given, *tensors])}, queries, keys):"]
    return "\n".join([*text, f"    attend(out, {', '.join(arguments)})", ""])


@functools.cache
def _kernel(source: str) -> Any:
    # Triton reads a kernel's source through `inspect`.
    name = f"<attention {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    defined: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), defined)
    return defined["attention_kernel"]


@triton_op("recexport_gpu::attention", mutates_args=())
def attention(
    query: Tensor,
    query_index: Tensor | None,
    key: Tensor,
    key_index: Tensor | None,
    values: Tensor,
    values_index: Tensor | None,
    query_places: Tensor | None,
    key_places: Tensor | None,
    grid: list[int],
    tensors: list[Tensor],
    form: str,
) -> Tensor:
    """As `ops.fused.attention`, but `tensors` lacks those that are numbers in the `Form`.

    `key_places` may go on with places beyond the grid, so that the host need not know how many keys there are.
    """
    (samples, queries, keys), heads = grid, int(query.shape[1])
    own = query, query_index, key, key_index, values, values_index, query_places, key_places
    given = {name: tensor.contiguous() for name, tensor in zip(_NAMED, own) if tensor is not None}
    for side, width in (("query", queries), ("key", keys)):
        if (places := given.get(f"{side}_places")) is not None:
            given[f"{side}_offsets"] = torch.searchsorted(places, torch.arange(samples + 1, device=key.device) * width)
    tokens = samples * queries if query_places is None else query_places.shape[0]
    out = query.new_empty(tokens, heads, values.shape[2])
    sizes, depths = (heads, int(query.shape[2]), int(values.shape[2])), [int(x.shape[4:].numel()) for x in tensors]
    kernel = _kernel(_source(Form(*json.loads(form)), list(given), sizes, depths))
    launch = wrap_triton(kernel)[(samples * heads * (queries // QUERIES.value + 1),)]
    launch(out, *given.values(), *(tensor.contiguous() for tensor in tensors), queries, keys)
    return out
