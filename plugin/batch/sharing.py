"""Which keys of a variable batch repeat together, such as a user's features across candidates.

The example is only a hint for speed. The program is right whatever a later batch repeats.
"""

from torch import Tensor


def keys_sharing_rows(inverse: Tensor) -> list[list[int]]:
    """Groups of keys with the same inverse indices, in which at least every other sample is a repeat."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for key, rows in enumerate(inverse.tolist()):
        if 2 * len(set(rows)) <= len(rows):
            groups.setdefault(tuple(rows), []).append(key)
    return list(groups.values())
