"""From Dynamo's graph to ATen. The private parts of AOTAutograd and Inductor are used here."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext
from torch.export import exported_program
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from recexport.backports import inductor_backports
from recexport.capture.tracing.substitution import patched
from recexport.decomps import for_capture
from recexport.ops.checks import BAD_BATCH
from recexport.ops.errors import InputError


def drop_inference_mode(module: fx.GraphModule) -> None:
    """Make a forward's own `inference_mode` a `no_grad`. AOTAutograd cannot take a view of an inference tensor."""
    modes = torch.autograd.grad_mode
    outer: dict[object, bool] = {}
    is_enabled = torch.is_grad_enabled()
    for node in module.graph.nodes:
        if node.target is modes._enter_inference_mode:
            outer[node], is_enabled = is_enabled, not node.args[0]
        elif node.target is modes._exit_inference_mode and node.args[0] in outer:
            is_enabled = outer[node.args[0]]
        else:
            is_enabled = node.args[0] if node.target is torch._C._set_grad_enabled else is_enabled
            continue
        node.target, node.args = torch._C._set_grad_enabled, (is_enabled,)
    module.recompile()


def needs_gradients(module: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"])
    # An operator may return a parameter as it is, which requires a gradient in any mode.
    return any(isinstance(found, Tensor) and found.grad_fn is not None for found in values) and (
        torch.is_grad_enabled() or any(module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))
    )


def for_inference(
    module: fx.GraphModule,
    inputs: Sequence[object],
    compiler: Callable[[fx.GraphModule, set[int]], Callable[..., object]],
) -> Callable[..., object]:
    """Trace to a functional graph. `compiler` gets it, and the positions of its read-only parameters and buffers."""

    def compile_functional(functional: fx.GraphModule, _: list[object]) -> Callable[..., object]:
        facts: Any = TracingContext.get().fw_metadata
        run = compiler(functional, set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices))

        def boxed(arguments: list[object]) -> object:
            return run(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    # As after torch.export, `linear` and its like stay whole, which is how the passes know them.
    table: Any = for_capture()
    kept, table = exported_program._split_decomp_table_to_cia_and_python_decomp(table)
    with exported_program._override_composite_implicit_decomp(kept), torch.no_grad():
        return aot_autograd(fw_compiler=compile_functional, decompositions=table)(module, inputs)


@contextlib.contextmanager
def outside_dispatch_modes() -> Iterator[None]:
    """Leave the dispatch mode with which AOTAutograd watches a first call, so that we can compile during it."""
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _is_true_now(condition: torch.SymBool) -> bool:
    """`guard_or_true`, with `backed_size_oblivious` off.

    AOTAutograd asks whether a saved tensor has the strides that it was traced with, and fixes them to the example's
    if not. With that setting on, the answer is always no.
    """
    with shape_config.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
        return guard_or_true(condition)


def for_training(module: fx.GraphModule, inputs: list[Tensor | int | torch.SymInt | None]) -> Callable[..., object]:
    """Inductor compiles the forward and the backward around our operators, which bring their own gradients."""
    from torch._inductor.compile_fx import compile_fx

    with (
        # The backward must be compiled while the frame's scope lasts. The cache knows nothing of our gradients.
        functorch_config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        # The tag keeps out cached code that takes each size to be at least 2.
        torch.compiler.config.patch(cache_key_tag=f"{torch.compiler.config.cache_key_tag}recexport"),  # type: ignore[attr-defined]
        patched(graph_compile, "guard_or_true", _is_true_now),
        inductor_backports(),
    ):
        compiled: Any = compile_fx(module, inputs)

    def run(*arguments: object) -> object:
        try:
            return compiled(*arguments)
        except RuntimeError as error:
            if BAD_BATCH not in str(error):
                raise
            raise InputError(str(error).partition(BAD_BATCH)[2].splitlines()[0]) from None

    return run
