"""GFLOP/s of matrix products in many shapes and spellings, beside eager and ONNX Runtime, on one thread."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from bench import DISTINCT_REQUESTS, check, machine, measure, quiet_and_seeded, summary
from routes import compiled, plain_onnx_runtime
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

BATCHES = (1, 32, 256)
T, H, D, F = 16, 4, 128, 256  # tokens or experts, heads, and the widths before and after a product
Shape = tuple[int, ...]


class Product(nn.Module):
    """`function` of the inputs, and then of weights that have these shapes."""

    def __init__(self, function: Callable[..., Tensor], *shapes: Shape) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(torch.randn(shape) / 10 for shape in shapes)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights)


class Slices(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(D, F) for _ in range(T))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(x[:, at]) for at, layer in enumerate(self.layers)], dim=1)


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    inputs: list[Shape]  # of one sample

    def request(self, batch: int) -> tuple[Tensor, ...]:
        return tuple(torch.randn(batch, *shape) for shape in self.inputs)


def product(function: Callable[..., Tensor], inputs: list[Shape], *weights: Shape) -> Case:
    return Case(lambda: Product(function, *weights), inputs)


def einsum(equation: str) -> Case:
    """An operand that starts with b is an input, and any other a weight."""
    sizes, operands = {"t": T, "s": T, "h": H, "d": D, "f": F}, equation.partition("->")[0].split(",")
    shapes = [tuple(sizes[letter] for letter in operand.removeprefix("b")) for operand in operands]
    inputs = sum(operand.startswith("b") for operand in operands)
    return product(functools.partial(torch.einsum, equation), shapes[:inputs], *shapes[inputs:])


EQUATIONS = (
    "btd,tdf->btf",
    "btd,tfd->btf",
    "btd,dtf->btf",
    "bdt,tdf->bft",
    "bd,tdf->btf",
    "btd,tdf->bf",
    "bthd,thdf->bthf",
    "bhtd,thfd->bhtf",
    "btd,thdf->bthf",
    "btd,bsd->bts",
)
CASES = {
    **{
        f"linear {inputs}x{outputs}": Case(functools.partial(nn.Linear, inputs, outputs), [(inputs,)])
        for inputs, outputs in ((64, 64), (429, 100), (512, 256), (1024, 1024), (2048, 16))
    },
    "linear on tokens": Case(lambda: nn.Linear(D, F), [(T, D)]),
    "matmul, weight right": product(torch.matmul, [(T, D)], (D, F)),
    "matmul, weight left": product(lambda x, w: w @ x, [(T, D)], (2 * T, T)),
    "matmul, weight left of x.T": product(lambda x, w: (w @ x.T).T, [(4 * D,)], (F, 4 * D)),
    "matmul, unsqueezed": product(lambda x, w: (x.unsqueeze(2) @ w).squeeze(2), [(T, D)], (T, D, F)),
    "matmul, unsqueezed, weight left": product(lambda x, w: (w @ x.unsqueeze(3)).squeeze(3), [(T, D)], (T, F, D)),
    **{f"einsum {equation}": einsum(equation) for equation in EQUATIONS},
    "bmm, transposed": product(lambda x, w: torch.bmm(x.transpose(0, 1), w).transpose(0, 1), [(T, D)], (T, D, F)),
    "baddbmm, transposed": product(
        lambda x, w, bias: torch.baddbmm(bias, x.transpose(0, 1), w).transpose(0, 1), [(T, D)], (T, D, F), (T, 1, F)
    ),
    "stacked linears": Case(Slices, [(T, D)]),
    "grouped conv1d": Case(lambda: nn.Conv1d(T * D, T * F, 1, groups=T), [(T * D, 1)]),
    "tensordot": product(lambda x, w: torch.tensordot(x, w, dims=2), [(T, D)], (T, D, F)),
    "activations, bmm": product(torch.bmm, [(4 * T, D), (D, 4 * T)]),
    "activations, x @ x.mT": product(lambda x: x @ x.mT, [(27, 64)]),
    "activations, vector": product(torch.matmul, [(100, D), (D, 1)]),
}


def flops_of_a_sample(model: nn.Module, example: tuple[Tensor, ...]) -> float:
    with FlopCounterMode(display=False) as counter:
        model(*example)
    return counter.get_total_flops() / len(example[0])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--precision", choices=("fp32", "bf16", "int8", "auto"), default="fp32", help="of compile()")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    options = parser.parse_args()
    if not (names := [name for name in CASES if any(word in name for word in options.words)]):
        parser.error(f"the cases are: {'; '.join(CASES)}")
    quiet_and_seeded()
    torch.set_num_threads(1)
    print(f"{machine()}; recexport in {options.precision}, and the others in fp32")
    print(f"{'GFLOP/s':34}{'batch':>6}{'eager':>13}{'onnxruntime':>13}{'recexport':>13}")
    gains = {}
    for name in names:
        model, examples = CASES[name].make().eval(), [CASES[name].request(32) for _ in range(4)]
        ready = {"eager": model, "onnxruntime": plain_onnx_runtime(model, *examples[0])}
        ready["recexport"] = compiled(model, examples, precision=options.precision)
        flops = flops_of_a_sample(model, examples[0])
        for batch in options.batches:
            requests = [CASES[name].request(batch) for _ in range(DISTINCT_REQUESTS)]
            for label, serve in ready.items():
                check(serve(*requests[0]), model(*requests[0]), label == "recexport" and options.precision != "fp32")
            times = measure(ready, requests, callers=0)
            eager, onnx, ours = rates = [flops * batch / found["median_us"] / 1e3 for found in times.values()]
            gain = gains[f"{name}, batch {batch}"] = ours / max(eager, onnx)
            print(f"{name:34}{batch:6}{''.join(f'{rate:13.1f}' for rate in rates)}{gain:7.2f}x", flush=True)
    print(f"recexport: {summary(gains)}")


if __name__ == "__main__":
    main()
