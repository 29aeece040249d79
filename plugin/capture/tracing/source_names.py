"""The names of modules and weights stay text in the Python that torch.fx generates from them."""

import functools
import keyword

from torch import fx

from recexport.capture.tracing.substitution import substitutes_in_export


def _attribute(owner: str, name: str) -> str:
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if is_plain else f"getattr({owner}, {name!r})"


@substitutes_in_export(fx.graph, "_format_target")
def attribute_path(base: str, target: str) -> str:
    """torch's own writes `self.class`, and puts any other name between quotes as it is."""
    return functools.reduce(_attribute, target.split("."), base)
