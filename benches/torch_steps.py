"""Trains a small model for as many steps as each line of input says, and prints the times that pytorch.py asks for."""

import ctypes
import gc
import importlib
import os
import statistics
import sys
import time

import torch

if "LOAD" in os.environ:
    ctypes.CDLL(os.environ["LOAD"])
if "PROBING" in os.environ:
    importlib.import_module("probing")
torch.set_num_threads(1)
model = torch.nn.Sequential(*(part for _ in range(8) for part in (torch.nn.Linear(32, 32), torch.nn.ReLU())))
optimizer, inputs = torch.optim.AdamW(model.parameters(), lr=0), torch.randn(8, 32)
gc.freeze()


def step_ns() -> int:
    start = time.thread_time_ns()
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()
    return time.thread_time_ns() - start


# After a step, or the threads that a tool starts then would be held to this core too.
step_ns()
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
for line in sys.stdin:
    if "PROFILE_TO" in os.environ:
        with torch.profiler.profile() as profiler:
            times = [step_ns() for _ in range(int(line))]
        profiler.export_chrome_trace(os.environ["PROFILE_TO"])
    else:
        times = [step_ns() for _ in range(int(line))]
    print(statistics.median(times), time.thread_time_ns(), time.process_time_ns(), flush=True)
# Or Triton lists what is frozen as leaks.
gc.unfreeze()
