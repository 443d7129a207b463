"""`torch.compile`: the time that it takes, and the optimizer updates whose ranges it leaves out."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from . import native
from .patching import after_import, guarded, in_range, outermost, wrap
from .pytorch import identity_of, note_update

IN_AN_UPDATE = (
    r'/torch/optim/((?!lr_scheduler|swa_utils)\w+\.py", line \d+, in step|optimizer\.py", line \d+, in wrapper)\b'
)
PART_OF_STEP = r"(torch_dynamo_resume_in_)*step(_at_\d+)*"

# Graph breaks may split an optimizer's `step`. By its identity, this is the one part that counts.
_counted_parts: dict[int, str] = {}
_compiling = outermost(in_range(b"compile", b"torch.compile"))


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _own_code() -> Iterator[CodeType]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
    values = [value for module in modules for value in vars(module).values()]
    values += [member for value in values if isinstance(value, type) for member in vars(value).values()]
    for value in values:
        if isinstance(value, FunctionType) and value.__code__.co_filename.startswith("<gputrace>"):
            yield from _within(value.__code__)


def _compiling_frame(arguments: dict[str, Any]) -> Callable[[], None] | None:
    code = arguments["code"]
    is_after_update = "resume_in_wrapper" in code.co_name and code.co_filename.endswith("/torch/optim/optimizer.py")
    if is_after_update and not _counted_parts:
        native.unavailable(b"torch.compile made no graph of an optimizer's update, so it ends no step. Mark the steps.")
    return _compiling(arguments)


@after_import("torch._dynamo.convert_frame")
def _dynamo(module: Any) -> None:
    # Or it would try to compile the adapters, where they run between its graphs.
    for code in _own_code():
        module.skip_code(code)
    wrap(module, "_compile", _compiling_frame)


@after_import("torch._inductor.compile_fx")
def _inductor(module: Any) -> None:
    """A backward pass is compiled when it first runs."""
    wrap(module, "_compile_fx_inner" if hasattr(module, "_compile_fx_inner") else "fx_codegen_and_compile", _compiling)


def _as_update(output: Any, graph: Any) -> Callable[[Any], Any] | None:
    """If the graph is an optimizer's update, what makes its compiled form say so."""
    frame = output.root_tx
    optimizer = frame.f_locals.get("self")
    part = frame.f_code.co_name
    is_own = re.fullmatch(PART_OF_STEP, part) and isinstance(optimizer, sys.modules["torch"].optim.Optimizer)
    if not is_own and not any(re.search(IN_AN_UPDATE, node.stack_trace or "") for node in graph.graph.nodes):
        return None
    identity = identity_of(optimizer) if is_own else id(frame.f_code)
    if _counted_parts.setdefault(identity, part) != part:
        return None
    find = weakref.ref(optimizer) if is_own else lambda: None

    def around(compiled: Any) -> Any:
        def update(*args: Any, **kwargs: Any) -> Any:
            span = native.begin(b"optimizer", b"Optimizer.step#compiled")
            try:
                return compiled(*args, **kwargs)
            finally:
                native.end(span)
                if find() is not None:
                    guarded("optimizers", note_update, find())
                native.end_update(identity)

        return update

    return around


@after_import("torch._dynamo.output_graph")
def _graphs(module: Any) -> None:
    real = module.OutputGraph.call_user_compiler

    @functools.wraps(real)
    def call_user_compiler(self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        around = guarded("compiled optimizers", _as_update, self, gm)
        compiled = real(self, gm, *args, **kwargs)
        return compiled if around is None else around(compiled)

    module.OutputGraph.call_user_compiler = call_user_compiler
