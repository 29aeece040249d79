"""`torch.compile(model, backend="recexport")`. Importing this, as torch does on first use, is all the setup."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from recexport.ops.fbgemm.loading import require_fbgemm

require_fbgemm()  # before TorchRec, whose own error says nothing of the cure

from recexport.capture.tracing.substitution import is_capturing, keeps_views  # noqa: E402
from recexport.capture.tracing.writes import writes_to_a_part  # noqa: E402
from recexport.dynamo import aot  # noqa: E402
from recexport.dynamo.frames import NeedsViews, scope_frames_of  # noqa: E402
from recexport.dynamo.inference import Inference  # noqa: E402
from recexport.dynamo.options import parse_options  # noqa: E402


def backend(
    module: fx.GraphModule, inputs: list[Tensor | int | torch.SymInt | None], **keywords: Any
) -> Callable[..., object]:
    """Compile one of Dynamo's graphs: as `Program.compile` would, or with Inductor where it needs gradients."""
    _, settings = parse_options(**keywords)
    if is_capturing() and not keeps_views() and writes_to_a_part(module.graph):
        raise NeedsViews
    aot.drop_inference_mode(module)
    if aot.needs_gradients(module):
        return aot.for_training(module, inputs)
    return aot.for_inference(module, inputs, functools.partial(Inference, settings=settings))


scope_frames_of(backend)
