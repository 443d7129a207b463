"""The agent's functions. They keep the GIL, so a call lets no other thread in."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint64
from typing import Any

_agent = ctypes.PyDLL(None)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_agent, f"gputrace_{name}")
    function.restype, function.argtypes = result, arguments
    return function


join = _function("adapter_join", None, c_char_p, c_int, c_int, c_int, c_char_p)
begin_group = _function("adapter_begin_group", None, c_char_p, c_char_p, c_char_p, POINTER(c_int), c_int, c_int)
end_group = _function("adapter_end_group", None)
begin = _function("adapter_begin", c_uint64, c_char_p, c_char_p)
end = _function("v1_end", None, c_uint64)
begin_run = _function("adapter_begin_run", None, c_char_p, c_int64, c_int64)
end_run = _function("adapter_end_run", None)
name_optimizer = _function("adapter_name_optimizer", None, c_uint64)
end_update = _function("adapter_end_update", None, c_uint64)
measure = _function("adapter_measure", None, c_size_t, c_size_t)
has_blocks = _function("adapter_has_blocks", c_bool)
label = _function("adapter_label", None, c_size_t, c_char_p)
raised = _function("adapter_raised", None, c_char_p)
unavailable = _function("adapter_unavailable", None, c_char_p)


def text(value: object) -> bytes:
    return str(value).encode(errors="replace")


def numbers(values: "list[int]") -> Any:
    return (c_int * len(values))(*values)
