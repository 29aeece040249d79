"""The places in which a model's state is looked for."""

import gc

from torch import nn

from recexport.capture.python.reach import Reachable


class Annotated(nn.Module):
    calls: int = 0


def test_a_class_is_not_written_through_its_dict():
    """Python's cache of a class's attributes would go on giving the old value, even once that is freed."""
    (own,) = gc.get_referents(vars(Annotated))
    holders = [place.holder for place in Reachable(Annotated()).places]
    assert any(holder is Annotated for holder in holders) and not any(holder is own for holder in holders)
