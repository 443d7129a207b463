"""Optimizers, the tensors that they know the purpose of, and checkpoints."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import native
from .patching import after_import, guarded, in_range, outermost, wrap

MAX_OPTIMIZERS = 4096

# By an optimizer's id.
_updates: dict[int, int] = {}


def _label(tensor: Any, purpose: bytes) -> None:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if isinstance(tensor, sys.modules["torch"].Tensor):
        native.label(tensor._cdata, purpose)


def _label_group(optimizer: Any, group: dict[str, Any]) -> None:
    for weights in group["params"]:
        _label(weights, b"weights")
        _label(weights.grad if weights.is_leaf else None, b"gradients")
        state = optimizer.state.get(weights)
        for part in state.values() if isinstance(state, dict) else ():
            _label(part, b"optimizer_state")


def identity_of(optimizer: Any) -> int:
    """By what it updates, since a loop may make a new one each time."""
    groups = optimizer.param_groups
    weights = groups[0]["params"] if groups else ()
    return abs(hash((id(weights[0]), len(weights), len(groups)))) if weights else id(optimizer)


class _Last(threading.local):
    find: Callable[[], Any] = staticmethod(lambda: None)


_last = _Last()


def _name(optimizer: Any) -> None:
    native.name_optimizer(guarded("optimizers", identity_of, optimizer) or id(optimizer))
    _last.find = weakref.ref(optimizer)


def note_update(optimizer: Any) -> None:
    """Its state is made late, and a checkpoint may replace it, so its tensors are looked at ever more rarely."""
    if len(_updates) > MAX_OPTIMIZERS:
        _updates.clear()
    count = _updates[id(optimizer)] = _updates.get(id(optimizer), 0) + 1
    if count & (count - 1) == 0 and native.has_blocks():
        for group in optimizer.param_groups:
            _label_group(optimizer, group)


def _adding_group(arguments: dict[str, Any]) -> Callable[[], None] | None:
    optimizer = arguments["self"]
    count = len(optimizer.param_groups)

    def label() -> None:
        for group in optimizer.param_groups[count:]:
            _label_group(optimizer, group)

    return label if native.has_blocks() else None


@after_import("torch.optim.optimizer")
def _tensors(_: Any) -> None:
    torch = sys.modules["torch"]
    known = torch.empty((3, 5, 7), dtype=torch.int16, device="cpu")
    native.measure(known._cdata, known.data_ptr())


@after_import("torch.optim.optimizer")
def _optimizers(module: Any) -> None:
    torch = sys.modules["torch"]
    # Before 2.3, Dynamo leaves an optimizer's hooks out.
    can_tell = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 3)

    def updated(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not (can_tell and torch.compiler.is_compiling()):
            if _last.find() is not optimizer:
                guarded("optimizers", _name, optimizer)
            guarded("optimizers", note_update, optimizer)

    module.register_optimizer_step_post_hook(updated)
    wrap(module.Optimizer, "add_param_group", _adding_group)


_saving = outermost(in_range(b"checkpoint", b"checkpoint save"))


@after_import("torch.serialization")
def _save(module: Any) -> None:
    wrap(module, "_save", _saving)


@after_import("torch.distributed.checkpoint.state_dict_saver")
def _save_in_shards(module: Any) -> None:
    wrap(module, "_save_state_dict" if hasattr(module, "_save_state_dict") else "save_state_dict", _saving)


@after_import("safetensors.torch")
def _save_safely(module: Any) -> None:
    wrap(module, "save_file", _saving)
