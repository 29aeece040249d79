"""Everything that is changed while a model is traced, and changed back afterwards."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torchrec.tensor_types import UIntXTensor

from recexport.capture.distributed import collectives  # noqa: F401
from recexport.capture.modules import (
    containers,  # noqa: F401
    fake_quantize,  # noqa: F401
    flex,  # noqa: F401
    float_collections,  # noqa: F401
    functional,  # noqa: F401
    processors,  # noqa: F401
    quantized,
    sharded,  # noqa: F401
)
from recexport.capture.modules.tbe import forward  # noqa: F401
from recexport.capture.modules.tbe.tables import TBE, ready_for_export
from recexport.capture.python import hashing  # noqa: F401
from recexport.capture.python.state import modules_restored
from recexport.capture.sizes import floats  # noqa: F401
from recexport.capture.tracing import source_names  # noqa: F401
from recexport.capture.tracing.substitution import Options, substituted
from recexport.internals import general_sizes
from recexport.ops.fbgemm.scope import corrected_fakes


@contextlib.contextmanager
def tracing(options: Options) -> Iterator[None]:
    with substituted(options), corrected_fakes(), general_sizes():
        yield


@contextlib.contextmanager
def plain_buffers(model: nn.Module) -> Iterator[None]:
    """Unwrap the buffers that cannot be made fake: INT4 and INT2 tables, and the parts of a sparse tensor."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if isinstance(buffer, UIntXTensor):
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.elem
                elif buffer is not None and buffer._base is not None and buffer._base.layout != torch.strided:
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.data
        yield


@contextlib.contextmanager
def prepared_for_export(model: nn.Module) -> Iterator[None]:
    """Ready `model` for torch.export, and undo that and whatever its modules set on themselves meanwhile."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(modules_restored(model))
        for module in list(model.modules()):
            quantized.unpack_rows(module)
            if isinstance(module, TBE):
                undo.enter_context(ready_for_export(module))
        undo.enter_context(plain_buffers(model))
        yield
