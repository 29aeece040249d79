"""The back ends that `compile(dense=...)` can name. The command's help reads this, so it imports no torch."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from recexport.backends.base import Executable

# Compiled files hold these names.
BACKENDS = {
    "native": "recexport.backends.native.executable:NativeExecutable",
    "inductor": "recexport.backends.aoti.stage:InductorStage",
    "tensorrt": "recexport.backends.tensorrt.stage:TensorRTStage",
}


def backend_named(name: str) -> type["Executable"]:
    return pkgutil.resolve_name(BACKENDS[name])
