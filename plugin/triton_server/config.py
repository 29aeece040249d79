"""A model's config.pbtxt, from its schema."""

import ast
import json
import re
from typing import Any

Fields = dict[str, Any]

# Triton counts each request as a batch of one, so this is the most requests that it hands over at once.
_MOST_REQUESTS = 64
_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16", "bool": "BOOL"}
_TYPES |= {f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def _quoted(text: str) -> str:
    """A protobuf string. A feature's key may hold any character."""
    safe = (chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'" else f"\\{byte:03o}" for byte in text.encode())
    return f"'{''.join(safe)}'"


def _sizes(port: Fields) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in port["shape"]]


def interface_of(schema: Fields) -> Fields:
    """What a client relies on, which every version of a model must keep."""
    return {
        side: [
            {"name": port["name"], "dtype": port["dtype"], "shape": _sizes(port), "keys": port["keys"]}
            for port in schema[side]
        ]
        for side in ("inputs", "outputs")
    }


def _quoted_interface(schema: Fields) -> str:
    return _quoted(json.dumps(interface_of(schema), separators=(",", ":")))


def interface_in(config: str) -> Fields | None:
    """As a config records it, however an editor or protobuf's own printer has laid it out."""
    quoted = r"""((["'])(?:\\.|(?!\2).)*\2)"""
    found = re.search(rf"""\bkey\s*:\s*["']interface["'].*?string_value\s*:\s*{quoted}""", config, re.DOTALL)
    return json.loads(ast.literal_eval(found[1])) if found else None


def _tensor(side: str, port: Fields) -> str:
    if port["dtype"] not in _TYPES or 0 in _sizes(port):
        raise ValueError(f"Triton has no tensor like {port['name']}, which is {port['dtype']}{_sizes(port)}")
    is_ragged = side == "input" and -1 in _sizes(port)
    fields = f"name: {_quoted(port['name'])} data_type: TYPE_{_TYPES[port['dtype']]} dims: {_sizes(port) or [1]}"
    return f"{side} {{ {fields}{' allow_ragged_batch: true' * is_ragged} }}"


def config_text(schema: Fields, backend: str, merges: bool, instances: int | None) -> str:
    """It names no model, so that the folder may be renamed."""
    lines = [
        f'backend: "{backend}"',
        f"max_batch_size: {_MOST_REQUESTS}",
        *["dynamic_batching {}"] * merges,
        f"instance_group {{ kind: KIND_CPU{f' count: {instances}' if instances else ''} }}",
        "",
        "# Each tensor has a first dimension of 1, for the request, before these.",
        *(_tensor("input", port) for port in schema["inputs"]),
        *(_tensor("output", port) for port in schema["outputs"]),
        "",
        "# A version with other tensors, or with other keys, is refused.",
        f'parameters {{ key: "interface" value {{ string_value: {_quoted_interface(schema)} }} }}',
    ]
    return "\n".join(lines) + "\n"
