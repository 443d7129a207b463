"""Two spawned ranks that set their own variables. Rank 1 never joins the second collective."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def work(rank, rendezvous):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    dist.broadcast(torch.zeros(1), 0)
    if rank == 0:
        dist.all_reduce(torch.zeros(1))
    with torch.profiler.record_function("stuck"):
        time.sleep(600)


if __name__ == "__main__":
    ranks = torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, join=False, start_method="spawn")
    sys.stdin.readline()
    for pid in ranks.pids():
        os.kill(pid, signal.SIGKILL)
