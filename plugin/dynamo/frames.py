"""The scope in which Dynamo compiles one frame for our backend. Its private entry point and settings are used here.

torch.compile calls a backend only after tracing, and gives it no say in how that is done. So the function that
compiles a frame is wrapped, once, and the wrapper steps aside for every other backend.
"""

import contextlib
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config, convert_frame, exc
from torch._dynamo.backends.distributed import DDPOptimizer
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound

from recexport.capture.tracing.inlining import replacements_inlined
from recexport.capture.tracing.inputs import holds_batch_of_one
from recexport.capture.tracing.substitution import SUBSTITUTIONS, Substitution, using, with_views
from recexport.dynamo.options import parse_options
from recexport.dynamo.symbols import batch_sizes_symbolic
from recexport.ops.errors import InputError
from recexport.ops.fbgemm.scope import corrected_fakes

# Each order of keys, type of ids and model of a class is a graph of its own, so Dynamo's limit is too tight.
MOST_GRAPHS, _DYNAMOS_LIMIT = 256, 8
_SHAPES_DISAGREE = re.compile(
    r"Sizes of tensors must match|Expected .* in dimension \d+|size of tensor a|same reduction dim|"
    r"Attempting to broadcast|shape .* is invalid for input|stack expects each tensor|shapes cannot be multiplied"
)

_STOCK_FRAMES = {id(entry.code): entry for entry in SUBSTITUTIONS if entry.code is not None}
_frames_with_torchrec: weakref.WeakSet[CodeType] = weakref.WeakSet()


class NeedsViews(BaseException):
    """The frame writes to a part of a batch, and must be traced again. Dynamo would report an Exception."""


@functools.cache
def _forwarding(entry: Substitution) -> CodeType:
    """Code that can run in the stock function's frame, with its arguments and closure, and calls the replacement."""
    code = entry.code
    assert code is not None
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    source = f"""
def enclosing({", ".join(code.co_freevars)}):
    def {code.co_name}({", ".join([*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars])}):
        {"nonlocal " + ", ".join(code.co_freevars) if code.co_freevars else ""}
        from {entry.replacement.__module__} import {entry.replacement.__name__} as replacement
        return replacement({", ".join([*positional, *star, *(f"{name}={name}" for name in keywords), *stars])})
    return {code.co_name}
"""
    scope: dict[str, Any] = {}
    exec(compile(source, f"<recexport: {entry.stock.__qualname__}>", "exec"), scope)
    return scope["enclosing"](*code.co_freevars).__code__


def _settings(code: CodeType, traces_data: bool) -> dict[str, int]:
    """Unless it `traces_data`, Dynamo ends the graph where a number or a size comes from a tensor's values."""
    settings: dict[str, int] = {
        "capture_scalar_outputs": traces_data,
        "capture_dynamic_output_shape_ops": traces_data,
        "specialize_float": True,
        "skip_nnmodule_hook_guards": False,  # or a hook that is added after the first call would never run
        # torch 2.11 would miss a change to a dict inside a module, or to a function's defaults.
        "use_recursive_dict_tags_for_guards": False,
        "skip_guards_on_constant_func_defaults": False,
    }
    if code not in _frames_with_torchrec:
        return settings
    # Past the limit a call must fail: Dynamo would run stock TorchRec, which checks no batch, and misreads some.
    limits: dict[str, int] = {"fail_on_recompile_limit_hit": not config.suppress_errors}
    if config.recompile_limit == _DYNAMOS_LIMIT:
        # The accumulated limit counts refused batches too.
        limits |= {"recompile_limit": MOST_GRAPHS, "accumulated_recompile_limit": sys.maxsize}
    return settings | limits


@contextlib.contextmanager
def _compiling(
    code: CodeType, arguments: dict[str, object], keywords: dict[str, Any], traces_data: bool
) -> Iterator[None]:
    options, _ = parse_options(**keywords)
    with (
        using(options),
        replacements_inlined() as inliner,
        corrected_fakes(),
        batch_sizes_symbolic(holds_batch_of_one(arguments)),
        config.patch(_settings(code, traces_data)),
    ):
        try:
            yield
        except exc.TorchRuntimeError as error:
            said = next((line for line in str(error).splitlines() if _SHAPES_DISAGREE.search(line)), None)
            if said is None:
                raise
            raise InputError(f"the batch does not fit the model's shapes: {said.rpartition(': got ')[2]}") from error
        finally:
            if inliner.met_torchrec:
                _frames_with_torchrec.add(code)


def _is_about_data(error: BaseException | None) -> bool:
    """Whether Dynamo gave up on a number or a size that comes from the data, as in `bincount(ids).tolist()`."""
    while error is not None and not isinstance(error, GuardOnDataDependentSymNode | PendingUnbackedSymbolNotFound):
        error = error.__cause__ or error.__context__
    return error is not None


def _unwrapped(compiler: Any) -> Any:
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return compiler


def scope_frames_of(backend: Callable[..., object]) -> None:
    """From now on, compile in our scope the frames that are bound for `backend`."""
    compile_frame: Any = convert_frame._compile

    @functools.wraps(compile_frame)
    def scoped(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        its_globals, its_locals, builtins, closure, compiler, *rest = args
        frame = its_globals, its_locals, builtins, closure
        splitter = getattr(_unwrapped(compiler), "__self__", None)
        whole = splitter.backend_compile_fn if isinstance(splitter, DDPOptimizer) else compiler
        inner = _unwrapped(whole)
        if getattr(inner, "compiler_fn", inner) is not backend:
            return compile_frame(code, *args, **kwargs)
        keywords = getattr(inner, "kwargs", {})
        traced = _forwarding(_STOCK_FRAMES[id(code)]) if id(code) in _STOCK_FRAMES else code
        # DistributedDataParallel splits a graph to overlap the reduction of gradients, when there are any.
        given = traced, *frame, compiler if torch.is_grad_enabled() else whole, *rest
        views: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        traces_data = True
        while True:
            try:
                with _compiling(code, its_locals, keywords, traces_data), views():
                    return compile_frame(*given, **kwargs)
            except NeedsViews:
                views = with_views  # the backend raises it only without them
            except Exception as error:
                if not traces_data or not _is_about_data(error):
                    raise
                traces_data = False

    convert_frame._compile = scoped
