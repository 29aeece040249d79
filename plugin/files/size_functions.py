"""torch.export traces more functions of sizes than it can save, such as `math.ceil`. Importing this adds the others."""

import math
import operator
from typing import Any

import torch
from torch._export.serde import serialize

_stock_operator_named = serialize.GraphModuleDeserializer.deserialize_operator


def _operator_named(deserializer: Any, name: str) -> Any:
    return round if name == "builtins.round" else _stock_operator_named(deserializer, name)


_MATH = [function for name, function in vars(torch).items() if name.startswith("_sym_") and hasattr(math, name[5:])]
serialize._SYM_OPS.update((math.ceil, math.floor, round, operator.abs, operator.xor, *_MATH))  # type: ignore[arg-type]
serialize.GraphModuleDeserializer.deserialize_operator = _operator_named  # type: ignore[assignment,method-assign]
