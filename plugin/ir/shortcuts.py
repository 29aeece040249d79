"""Which guards only say that a size is not 0 or 1."""

import sympy


def is_shortcut(condition: sympy.Basic) -> bool:
    """Whether it fails only at sizes of 0 or 1, where operators take shortcuts that give the same result."""
    free, trials = sorted(condition.free_symbols, key=str), [2, 3, 5, 64, 1009, 2**24 + 1]
    if isinstance(condition, sympy.Ne) and condition.rhs in (0, 1) and not condition.lhs.is_Add:
        return True
    for turn in range(len(trials)):
        for step in (1, -1) if isinstance(condition, sympy.Ne) else (0, 1, -1):
            sizes = {symbol: trials[(turn + step * index) % len(trials)] for index, symbol in enumerate(free)}
            if condition.xreplace({s: sympy.Integer(n) for s, n in sizes.items()}) == sympy.false:
                return False
    return True
