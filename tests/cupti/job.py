"""Plays the CUDA driver and a job on it: `job.py SCENE LIBRARY`, where the library is loaded first."""

import ctypes
import os
import sys
import time

import nvtx

scene, first_library = sys.argv[1:]
ctypes.CDLL(first_library)
assert ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection() == 1


def standin(function, *arguments):
    converted = [word.encode() if isinstance(word, str) else ctypes.c_uint64(word) for word in arguments]
    getattr(ctypes.CDLL(os.environ["STANDIN"]), f"standin_{function}")(*converted)


def call(function, correlation, result=0):
    now = time.time_ns()
    standin("call", function, correlation, now, now + 500, result)
    return now


def launch(name, correlation):
    now = call("cudaLaunchKernel", correlation)
    standin("kernel", name, correlation, now + 1000, now + 3000, 0)


def fields():
    standin("device", 1, 1)
    standin("device", 5, 0)
    with nvtx.annotate("gputrace.step"):
        launch("_ZN2at6native6kernelILi4EfEEvPT0_", 1)
        now = call("cudaMemcpyAsync", 2)
        standin("copies", 2, now + 100, now + 400)
        call("cudaMalloc", 3, result=2)
        call("cudaEventQuery", 4)
        now = call("cudaGraphLaunch", 5)
        standin("kernel", "in_graph", 5, now, now + 100, 9)
        standin("kernel", "ncclDevKernel_AllReduce", 5, now + 50, now + 150, 9)
        call("cuLaunchKernel", 6)
        launch("through_both_layers", 6)
        now = call("cuLaunchKernelEx", 7)
        standin("kernel", "triton_kernel", 7, now, now + 10, 0)


def disorder():
    with nvtx.annotate("gputrace.step"):
        first, second = call("cudaLaunchKernel", 2**32 - 2), time.time_ns()
    standin("hand_over")
    with nvtx.annotate("gputrace.step"):
        now = time.time_ns()
        standin("kernel", "before_its_launch_record", 2**32 - 1, now, now + 10, 0)
        standin("hand_over")
        time.sleep(0.6)
        standin("call", "cudaLaunchKernel", 2**32 - 1, second, second + 5, 0)
        standin("kernel", "runs_a_step_later", 2**32 - 2, first + 10**8, first + 10**8 + 10, 0)
        launch("after_the_wrap", 1)
        for correlation, (name, start, end) in enumerate(
            [("zero", 0, 0), ("backwards", now, now - 7), ("too_early", 10**9, 10**9 + 5), ("hung", now, 0)], start=2
        ):
            call("cudaLaunchKernel", correlation)
            standin("kernel", name, correlation, start, end, 0)
        standin("kernel", "orphan", 99, now, now + 10, 0)
    standin("drop", 17)
    standin("complete_foreign_buffer")


def fork():
    launch("once", 1)
    if os.fork() == 0:
        sys.exit(0)
    assert os.wait()[1] == 0


def killed():
    launch("flushed", 1)
    time.sleep(2)
    os.kill(os.getpid(), 9)


def burst():
    standin("burst", 200_000, time.time_ns())


def small_buffers():
    for correlation in range(1, 201):
        launch("alone in its buffer", correlation)
        standin("hand_over")


def long_call():
    began = call("cuLaunchKernel", 1)
    time.sleep(3.5)
    standin("call", "cudaMalloc", 1, began - 1, time.time_ns(), 0)


def late_records():
    for step in range(1, 61):
        with nvtx.annotate("gputrace.step"):
            launch("kernel", step)
            time.sleep(0.1)


def pause():
    print("paused", flush=True)
    input()


def plain():
    with nvtx.annotate("still works"):
        if "STANDIN" in os.environ:
            launch("kernel", 1)


globals()[scene]()
