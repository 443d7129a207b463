"""Jobs on the played NCCL: `nccl_job.py SCENE [RANK SIZE]`."""

import ctypes
import os
import sys
import time

import nvtx
import plugin
from plugin import Comm

WORLD = 0xABCDEF0123456789
scene, rank, size = sys.argv[1], *map(int, sys.argv[2:] or (0, 4))


def forms():
    world = Comm(WORLD, size, rank, "world")
    with nvtx.annotate("gputrace.step"):
        world.run(world.collective("AllReduce", 100))
        world.run(world.collective("AllGather", 100, "ncclBfloat16"))
        world.run(world.pairwise("Send", 10, 3), 1)
        world.run(world.collective("ReduceScatter", 100, "Unknown"))
        world.run(world.pairwise("Send", 20, 3), 1)
        world.run(world.pairwise("Recv", 30, 3), 1)
        late = world.collective("AllReduce", 100)
    time.sleep(0.05)
    with nvtx.annotate("the device reaches it"):
        world.run(late, duration_ns=1000)
    world.finalize()


def disorder():
    comm = Comm(WORLD, size, rank)
    extra = comm.collective("AllReduce", 1)
    comm.run(extra)
    comm.end(comm.begin(extra, 2))
    comm.end(comm.begin(0xDEAD0000, 0) or 0xDEAD0004)
    comm.run(comm.collective("AllReduce", 2, channels=4), channels=2)
    comm.collective("AllReduce", 3)
    comm.begin(comm.collective("AllReduce", 4, channels=1), 0)
    comm.run(comm.collective("AllReduce", 5, channels=1), channels=3)
    comm.numbers["AllReduce"] += 2
    backwards = comm.begin(comm.collective("AllReduce", 6, channels=1), 0)
    comm.end(backwards, 5)
    comm.run(comm.collective("AllReduce", 7, channels=0))
    time.sleep(1.2)
    os.kill(os.getpid(), 9)


def aborted():
    comm = Comm(WORLD, size, rank)
    running = comm.begin(comm.collective("AllReduce", 1), 0)
    comm.finalize()
    comm.end(running)
    comm.collective("AllReduce", 2)


def flood():
    comm = Comm(WORLD, size, rank)
    for _ in range(17_000):
        comm.collective("AllReduce", 1)


def capture(has_collective=True):
    """It prints whether NCCL is asked for device times, during and after."""
    import device

    comm = Comm(WORLD, size, rank)
    device.call("cuStreamBeginCapture_v2", 5, 0)
    captured = has_collective and comm.call("AllReduce", 1, "ncclFloat32", is_captured=True)
    Comm(1, 2, 0)
    print(bool(plugin.mask.value & plugin.CHANNEL))
    comm.collective("AllGather", 1)
    device.call("cuStreamEndCapture", 5, None)
    Comm(2, 2, 0)
    print(bool(plugin.mask.value & plugin.CHANNEL))
    if captured:
        comm.plan(captured, "AllReduce", 1, "ncclFloat32", 1)
    comm.run(comm.collective("AllReduce", 2))


def capture_without_nccl():
    capture(has_collective=False)


def all_to_all():
    comm, other = Comm(WORLD, size, rank), Comm(1, 2, 0)
    comm.run(comm.pairwise("Send", 1, rank), 1)
    for own in (comm, other):
        own.run(own.collective("AllReduce", 1))
        print(bool(plugin.mask.value & plugin.CHANNEL))
    for own in (other, comm):
        own.run(own.collective("Broadcast", 1))
        print(bool(plugin.mask.value & plugin.CHANNEL))


def broadcasts():
    comm = Comm(WORLD, size, rank)
    for roots in ([0], [1, 1], [0, 1]):
        with comm.group():
            for root in roots:
                comm.call("Broadcast", 1, "ncclInt64", root)
        print(bool(plugin.mask.value & plugin.CHANNEL))


def subgroup_first():
    pair = Comm(0x100 + rank % 2, 2, rank // 2)
    time.sleep(0.3)
    Comm(WORLD, size, rank)
    pair.run(pair.pairwise("Send" if rank < 2 else "Recv", 1, 1 - rank // 2), 1)


def two_ranks_in_one():
    for own in (0, 1):
        Comm(WORLD, 2, own)


def with_pytorch():
    import torch

    with torch.profiler.record_function("nccl:broadcast"):
        Comm(1, 1, 0)
    with torch.profiler.record_function("nccl:all_reduce"):
        comm = Comm(WORLD, size, rank)
        comm.run(comm.collective("AllReduce", 1))
    with torch.profiler.record_function("nccl:all_reduce"):
        comm.run(comm.collective("AllReduce", 1))
    with torch.profiler.record_function("gloo:barrier"):
        pass


def hang(odd_one=None, is_timed=True):
    """Rank 3 stops short of its pair's operation. Rank 2 waits for it there, and the others for both."""
    world, pair = Comm(WORLD, size, rank), Comm(0x100 + rank // 2, 2, rank % 2)
    if not is_timed:
        world.call("AllReduce", 1, "ncclFloat32", is_captured=True)
    for _ in range(3):
        with nvtx.annotate("gputrace.step"):
            pair.run(pair.collective("AllGather", 8))
            world.run(world.collective("AllReduce", 8))
    if odd_one is not None:
        world.begin(world.collective("AllReduce", 9 if rank == odd_one else 8), 0)
    elif rank == 2:
        first, _ = pair.collective("AllGather", 8), world.collective("AllReduce", 8)
        pair.begin(first, 0)
    elif rank < 2:
        pair.run(pair.collective("AllGather", 8))
        world.begin(world.collective("AllReduce", 8), 0)
    input()


def all_inside(finished=1, pause_seconds=0):
    world = Comm(WORLD, size, rank)
    for _ in range(finished):
        world.run(world.collective("AllReduce", 8))
    time.sleep(pause_seconds)
    world.begin(world.collective("AllReduce", 8), 0)
    input()


def late_wait():
    all_inside(pause_seconds=4)


def left_behind():
    all_inside(finished=0 if rank == 2 else 1)


def untimed_hang():
    hang(is_timed=False)


def mismatch():
    hang(odd_one=1)


def straggle():
    """Rank 1 takes twice as long over its kernel, in times that are made up."""
    import device

    device.call("cuInit", 0)
    world, start_ns = Comm(WORLD, size, rank), time.time_ns()
    for step in range(1, 31):
        with nvtx.annotate("gputrace.step"):
            now, own_ns = time.time_ns(), 40_000_000 if rank == 1 else 20_000_000
            words = [ctypes.c_uint64(word) for word in (step, now, now + 500, 0, step, now, now + own_ns, 0)]
            device.cupti.standin_call(b"cudaLaunchKernel", *words[:4])
            device.cupti.standin_kernel(b"gemm", *words[4:])
            operation = world.collective("AllReduce", 8)
            time.sleep(max(0, (start_ns + step * 80_000_000 - time.time_ns()) / 1e9))
            world.run(operation, duration_ns=60_000_000 - own_ns)


def name():
    nvtx.mark("started")
    found = plugin.newest()
    print(ctypes.string_at(found[0]).decode() if found else "none")


globals()[scene]()
