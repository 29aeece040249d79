"""Running a row of the operator table: directly, and as an export whose sizes vary."""

import contextlib

import torch
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from operators.samples import Draw
from recexport.decomps import decompositions
from recexport.ops.fbgemm.scope import corrected_fakes

EXAMPLE = (5, 23)
SIZES = [EXAMPLE, (1, 0), (1, 1), (1, 6), (2, 0), (9, 61)]


@contextlib.contextmanager
def tracing():
    with corrected_fakes(), shapes_config.patch(backed_size_oblivious=True):
        yield


def lowered(module, args, dynamic_shapes=None, strict=False):
    with tracing():
        program = torch.export.export(module, args, dynamic_shapes=dynamic_shapes, strict=strict)
        return program.run_decompositions(decompositions())


def foreign_operators(program):
    used = tree_leaves([(node.target, node.args) for node in program.graph.nodes])
    return {str(each) for each in used if getattr(each, "namespace", "aten") not in ("aten", "prims")}


def _written(operator):
    return [at for at, argument in enumerate(operator._schema.arguments) if argument.is_write]


def _call(function, args, written):
    written = [at for at in written if args[at] is not None]
    args = [arg.clone() if at in written else arg for at, arg in enumerate(args)]
    return tree_leaves([function(*args), [args[at] for at in written]])


def outcome(operator, function, args):
    """What `function` returns, and what it leaves in the arguments that `operator` may write to."""
    return _call(function, args, _written(operator))


def expected(case, operator, args):
    return outcome(operator, case.reference or operator, args)


def assert_same(found, wanted, tolerance):
    torch.testing.assert_close(list(found), list(wanted), rtol=tolerance, atol=tolerance)


def _sizes(leaf):
    return tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else (leaf,) if type(leaf) is int else ()


class Calls(torch.nn.Module):
    """Calls a case's operators. An integer that varies comes in as a tensor's size.

    With `unbacked`, each size that equals the id count is first replaced by one that is read from a tensor.
    """

    def __init__(self, case, unbacked):
        super().__init__()
        self.operators, self.written, self.unbacked = case.operators, _written(case.operators[0]), unbacked
        self.leaves, self.spec = tree_flatten(case.sample(Draw(*EXAMPLE)))
        others = tree_leaves(case.sample(Draw(*SIZES[-1])))
        pairs = [list(zip(_sizes(leaf), _sizes(other))) for leaf, other in zip(self.leaves, others)]
        varying = [[dim for dim, (one, other) in enumerate(each) if one != other] for each in pairs]
        self.inputs = [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor) or varying[at]]
        self.counts_ids = [pairs[at][:1] == [(EXAMPLE[1], SIZES[-1][1])] for at in self.inputs]
        self.is_size = [not isinstance(self.leaves[at], torch.Tensor) for at in self.inputs]
        self.dynamic_shapes = (None, [dict.fromkeys(varying[at], torch.export.Dim.DYNAMIC) for at in self.inputs])
        self.leaves = [None if at in self.inputs else leaf for at, leaf in enumerate(self.leaves)]

    def arguments(self, args, count):
        leaves = tree_leaves(args)
        tensors = [
            torch.zeros(leaves[at]) if size else leaves[at].clone() for at, size in zip(self.inputs, self.is_size)
        ]
        return torch.tensor(count), tensors

    def forward(self, count, tensors):
        leaves = list(self.leaves)
        if self.unbacked:
            count = count.item()
            torch._check(count >= 0)
        for at, tensor, counts_ids, is_size in zip(self.inputs, tensors, self.counts_ids, self.is_size):
            if self.unbacked and counts_ids:
                tensor = tensor.index_select(0, torch.arange(count))
            leaves[at] = tensor.shape[0] if is_size else tensor
        args = tree_unflatten(leaves, self.spec)
        return [_call(operator, args, self.written) for operator in self.operators]

    def export(self, case, strict=False):
        return lowered(self, self.arguments(case.sample(Draw(*EXAMPLE)), EXAMPLE[1]), self.dynamic_shapes, strict)
