"""A small model on each route, against eager."""

import pytest
import torch
from artifacts import open_onnx, open_package, open_torchscript
from batches import assert_same
from torch import nn
from torch.utils._pytree import tree_leaves

import recexport

# torch 2.11's own loader prints a package's message, and raises one that only names the call.
REFUSAL = "bad batch|ONNXRuntimeError" + "|run_func_" * (torch.__version__ < "2.13")


class Forward(nn.Module):
    """`function(self, *inputs)` as a model in eval mode, with the keywords as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def artifacts(program, folder):
    """Each file that runs without us and needs no compiler, as a function of the flat inputs."""
    portable = program.portable()
    portable.save_torchscript(folder / "model.pt")
    portable.save_onnx(folder / "model.onnx")
    return {"torchscript": open_torchscript(folder / "model.pt")[0], "onnx": open_onnx(folder / "model.onnx")[0]}


def package(program, folder):
    program.portable().compile().save(folder / "package.pt2")
    return {"aoti": open_package(folder / "package.pt2")[0]}


def copied(request):
    """A model may write to its arguments."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, request)


@torch.no_grad()
def check_routes(model, example, requests, folder, refused=(), files=artifacts, **keywords):
    """Export on `example`. Each route must answer `requests` as eager does, and refuse the tensors in `refused`."""
    program = recexport.export(model, example, **keywords)
    program.compile().save(folder / "compiled.pt2")
    programs, flat = (program, recexport.load(folder / "compiled.pt2")), files(program, folder)
    for request in (example, *requests):
        want = model(*copied(request))
        for run in programs:
            assert_same(run(*request), want)
        for run in flat.values():
            assert_same(tree_leaves(run(*program.flatten(*request))), tree_leaves(want))
    for request in refused:
        for run in programs:
            with pytest.raises(recexport.InputError):
                run(*request)
        for run in flat.values():
            with pytest.raises(Exception, match=REFUSAL):
                run(*request)
    return program


def shapes_of(program):
    """The inputs' shapes, as the schema has them."""
    return [[str(size) for size in port.shape] for port in program._schema.inputs]
