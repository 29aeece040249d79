"""Edits to the C++ that Inductor generates, which make a bad request an exception and leave the weights optional."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.batch.schema import dtype_name
from recexport.ir.size_rules import SizeRule
from recexport.ops.errors import ExportError

_LEAST_THREADED_STEPS = 16384
_PRELUDE = """
#include <unistd.h>

namespace recexport {
using torch::aot_inductor::RAIIAtenTensorHandle;

inline void expect(bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
}

// torch 2.11 goes on after an operator has failed, and reads the results that it never made.
inline AOTITorchError succeeded(AOTITorchError status) {
    expect(status == AOTI_TORCH_SUCCESS, "an operator that the library called has failed");
    return status;
}
#define aoti_torch_proxy_executor_call_function(...) \\
    recexport::succeeded(aoti_torch_proxy_executor_call_function(__VA_ARGS__))

// Returns the sizes. Kernels assume a contiguous tensor, so any other is replaced by a copy.
inline const int64_t* accept(RAIIAtenTensorHandle& tensor, int32_t dtype, int32_t device, int64_t rank, const char* otherwise) {
    int32_t its_dtype, its_device, index;
    int64_t its_rank, *sizes, *strides;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &its_dtype));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &its_device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &its_rank));
    expect(its_dtype == dtype && its_device == device && its_rank == rank, otherwise);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    bool contiguous = true;
    for (int64_t dim = rank - 1, step = 1; dim >= 0; step *= sizes[dim--]) contiguous &= sizes[dim] < 2 || strides[dim] == step;
    if (contiguous) return sizes;
    std::vector<int64_t> steps(rank, 1);
    for (int64_t dim = rank - 1; dim > 0; --dim) steps[dim - 1] = steps[dim] * sizes[dim];
    AtenTensorHandle handle;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, sizes, steps.data(), dtype, device, index, &handle));
    RAIIAtenTensorHandle copy(handle);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
    tensor = std::move(copy);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    return sizes;
}

// The first word counts the bytes appended to this library, of which the last 8 are a magic number.
inline bool has_weights() {
    return *reinterpret_cast<const volatile uint64_t*>(_binary_constants_bin_start) > 8;
}

extern "C" __attribute__((weak)) void* PyEval_SaveThread();
extern "C" __attribute__((weak)) void PyEval_RestoreThread(void*);
extern "C" __attribute__((weak)) int PyGILState_Check();

// Releases the GIL, as none of torch's bindings does. A package that torch opens alone has one runner, and keeps it.
class WithoutGil {
    void* thread = !has_weights() && PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;

  public:
    ~WithoutGil() {
        try {
            if (thread) PyEval_RestoreThread(thread);
        } catch (...) { // Python is exiting, and unwinds a daemon thread, which would abort the process from here
            for (;;) pause();
        }
    }
};

// glibc gives freed memory back to the system, and each call would fault it in again, until it has seen a large block.
[[maybe_unused]] const bool keeps_buffers = [] {
    void* volatile block = std::malloc(31 << 20);
    std::free(block);
    return true;
}();
} // namespace recexport
"""  # noqa: E501


def _replace_once(pattern: str, replacement: Any, source: str) -> str:
    edited, count = re.subn(pattern, replacement, source)
    if count != 1:
        raise ExportError(f"torch {torch.__version__} generates C++ that recexport does not know: {pattern!r}")
    return edited


def input_checks(inputs: dict[str, Tensor], rules: Iterable[SizeRule]) -> list[str]:
    """C++ that refuses tensors unlike these fake ones. Inductor's code would read them out of bounds."""
    lines = []
    for index, (name, fake) in enumerate(inputs.items()):
        dtype = dtype_name(fake.dtype)
        kind = f"aoti_torch_dtype_{dtype}(), aoti_torch_device_type_{fake.device.type}(), {fake.dim()}"
        otherwise = f"bad batch: {name} must be {dtype}, of {fake.dim()} dimensions, on {fake.device.type}"
        lines.append(
            f'[[maybe_unused]] auto sizes_{index} = recexport::accept(inputs[{index}], {kind}, "{otherwise}");'
        )
    index_of = {name: index for index, name in enumerate(inputs)}
    for rule in rules:
        holds = rule.code(lambda size: f"sizes_{index_of[size.input]}[{size.dim}]")
        lines.append(f'recexport::expect({holds}, "{rule.otherwise}");')
    return lines


def edit_wrapper(source: str, checks: Sequence[str]) -> str:
    """Run `checks` and release the GIL on each call, and read weights from the library only if some were appended."""
    model_class = r"namespace torch::aot_inductor \{\s*namespace \{\s*class AOTInductorModelKernels"
    source = _replace_once(model_class, lambda found: _PRELUDE + found[0], source)
    source = _replace_once(r"(std::move\(cubin_dir\),\s*)false\)", r"\1recexport::has_weights())", source)
    block = "".join(f"\n        {line}" for line in checks)
    stolen = r"auto inputs = steal_from_raw_handles_to_raii_handles\(input_handles, \d+\);"
    start = f"\n    recexport::WithoutGil released;\n    {{{block}\n    }}"
    return _replace_once(stolen, lambda found: found[0] + start, source) if checks else source


def _block_after(lines: list[str], start: int) -> tuple[int, int]:
    """The lines that open and close the next block. Inductor gives each brace a line, and indents pairs alike."""
    opening = next(at for at in range(start, len(lines)) if lines[at].strip() == "{")
    closing = lines[opening].replace("{", "}")
    return opening, next(at for at in range(opening, len(lines)) if lines[at] == closing)


def _blocks_of_one_thread(lines: list[str], at: int, end: int) -> Iterator[tuple[int, int]]:
    """The outermost blocks of an OpenMP region in which no thread waits for another."""
    while at < end:
        if found := re.search(r"#pragma omp for.*collapse\((\d+)\)", lines[at]):
            for _ in range(int(found[1]) - 1):  # nothing may come between these loops
                at = _block_after(lines, at + 1)[0]
        elif lines[at].strip() == "{":
            closing = _block_after(lines, at)[1]
            if not re.search(r"#pragma omp (for|single|barrier)", "\n".join(lines[at:closing])):
                yield at, closing
                at = closing
        at += 1


def _worth_threads(region: list[str]) -> str:
    """A C++ condition: that the loops of an OpenMP region take enough steps to repay waking the other threads."""
    nests = re.split(r"#pragma omp (?:for|single)", "\n".join(region))
    bounds = [re.findall(r"for\(int64_t (x\d+)=.*?; \1<(.*?); \1\+", nest) for nest in nests]
    steps = [" * ".join(["1.0", *dict(loops).values()]) for loops in bounds]
    return f"{' + '.join(steps)} >= {_LEAST_THREADED_STEPS}"


def carry_exceptions(source: str) -> str:
    """Throw what an OpenMP region throws once the region has ended. An exception that leaves one aborts the process.

    The rest of the region still runs, on unfinished values. That is safe, as it checks each index that it reads.
    """
    lines, edits = source.split("\n"), []
    keep = "catch (...) { if (!failed.exchange(true)) failure = std::current_exception(); }"
    for at, line in enumerate(lines):
        if re.match(r"\s*#pragma omp parallel\b(?! for)", line):
            first, last = _block_after(lines, at)
            lines[at] += f" if({_worth_threads(lines[first:last])})"
            edits.append((at, "{ std::exception_ptr failure; std::atomic<bool> failed{false};\n%s"))
            edits.append((last, "%s\nif (failure) std::rethrow_exception(failure); }"))
            for opening, closing in _blocks_of_one_thread(lines, first + 1, last):
                edits += [(opening, "%s try {"), (closing, f"%s {keep} }}")]
    for at, form in edits:
        lines[at] = form % lines[at]
    return "#include <atomic>\n#include <exception>\n" + "\n".join(lines) if edits else source
