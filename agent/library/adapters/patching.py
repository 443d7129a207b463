"""Runs code after the program has imported a module, and around its functions.

A fault in an adapter is a row in `gaps`, and never the program's exception.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, Optional, TypeVar

from . import native

Adapter = Callable[[Any], None]
# It is given a call's arguments by name, and may return what to do once the call is over.
Before = Callable[[dict[str, Any]], Optional[Callable[[], None]]]
Result = TypeVar("Result")

_adapters: dict[str, list[Adapter]] = {}
_failed: set[str] = set()


def guarded(what: str, work: Callable[..., Result], *arguments: Any) -> Result | None:
    try:
        return work(*arguments)
    except Exception as error:
        if what not in _failed:
            _failed.add(what)
            native.unavailable(native.text(f"The adapter for {what} does not fit this version: {error!r}."))
        return None


def after_import(name: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        _adapters.setdefault(name, []).append(adapter)
        return adapter

    return register


def wrap(owner: Any, name: str, before: Before, on_error: Callable[[Exception], None] | None = None) -> None:
    real = inner = getattr(owner, name)
    while hasattr(inner, "__wrapped__"):
        inner = inner.__wrapped__
    names = inner.__code__.co_varnames[: inner.__code__.co_argcount] if isinstance(inner, FunctionType) else ()
    what = f"{owner.__name__}.{name}"

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        after = guarded(what, before, dict(zip(names, args), **kwargs))
        try:
            return real(*args, **kwargs)
        except Exception as error:
            if on_error is not None:
                guarded(what, on_error, error)
            raise
        finally:
            if after is not None:
                guarded(what, after)

    setattr(owner, name, wrapper)


def outermost(before: Before) -> Before:
    """For functions that may call each other."""
    thread = threading.local()

    def unless_nested(arguments: dict[str, Any]) -> Callable[[], None] | None:
        if getattr(thread, "is_inside", False):
            return None
        after = before(arguments)
        thread.is_inside = True

        def leave() -> None:
            thread.is_inside = False
            if after is not None:
                after()

        return leave

    return unless_nested


def in_range(kind: bytes, name: bytes) -> Before:
    return lambda _: functools.partial(native.end, native.begin(kind, name))


def _adapt(name: str, module: ModuleType) -> None:
    for adapter in _adapters.get(name, ()):
        guarded(name, adapter, module)


class _Loader:
    """It steps out of the way as soon as its module begins to run."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        _adapt(name, module)


class _Finder(threading.local):
    # Another finder may ask all the others in turn, as this one does.
    is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _adapters or self.is_asking or self not in sys.meta_path:
            return None
        self.is_asking = True
        try:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            self.is_asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


def watch_imports() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _adapters:
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            _adapt(name, module)
