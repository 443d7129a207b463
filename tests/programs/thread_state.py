"""Autograd hands a thread's callbacks to another, and restores them after a node. Prints what a profiler sees."""

import threading

import torch

threads = set()


def in_backward(work):
    values = torch.ones(1, requires_grad=True)
    values.register_hook(lambda _: work())
    with torch.enable_grad():
        values.sum().backward()


def nest(depth):
    """Past 60 levels, autograd goes on in a new thread."""
    threads.add(threading.get_ident())
    if depth:
        in_backward(lambda: nest(depth - 1))
    else:
        torch.ones(1).erf()


with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    nest(70)
print(len(threads), [event.name for event in profile.events()].count("aten::erf"))

in_backward(lambda: torch.autograd._enable_record_function(False))
with torch.profiler.record_function("heard again"):
    pass
