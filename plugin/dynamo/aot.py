"""From Dynamo's graph to ATen. The private parts of AOTAutograd and Inductor are used here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch.export import exported_program
from torch.utils._pytree import tree_leaves

from recexport.decomps import decompositions
from recexport.ops.checks import BAD_BATCH
from recexport.ops.errors import InputError


def needs_gradients(module: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"])
    # An operator may return a parameter as it is, which requires a gradient in any mode.
    return any(isinstance(found, Tensor) and found.grad_fn is not None for found in values) and (
        torch.is_grad_enabled() or any(module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))
    )


def _of_fbgemm() -> dict[Any, Callable[..., Any]]:
    return {operator: function for operator, function in decompositions().items() if operator.namespace == "fbgemm"}


def for_inference(
    module: fx.GraphModule, inputs: list[Any], compiler: Callable[[fx.GraphModule, set[int]], Callable[..., Any]]
) -> Callable[..., Any]:
    """`compiler` gets a functional graph, and the places of the parameters and buffers that the graph only reads."""

    def compile_functional(functional: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        facts: Any = TracingContext.get().fw_metadata
        run = compiler(functional, set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices))

        def boxed(arguments: list[Any]) -> Any:
            return run(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    # As after torch.export, `linear` and its like stay whole, which is how the passes know them.
    kept, table = exported_program._split_decomp_table_to_cia_and_python_decomp(_of_fbgemm())
    with exported_program._override_composite_implicit_decomp(kept), torch.no_grad():
        return aot_autograd(fw_compiler=compile_functional, decompositions=table)(module, inputs)


def for_training(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor compiles the forward and the backward around our operators, which bring their own gradients."""
    from torch._inductor.compile_fx import compile_fx

    # The backward must be compiled now, while the frame's scope lasts.
    with functorch_config.patch(force_non_lazy_backward_lowering=True):
        compiled: Any = compile_fx(module, inputs)

    def run(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except RuntimeError as error:
            if BAD_BATCH not in str(error):
                raise
            raise InputError(str(error).partition(BAD_BATCH)[2].splitlines()[0]) from None

    return run
