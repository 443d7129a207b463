"""Three forked ranks. Rank 2 never joins the second collective, and the others dump while they wait."""

import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d


def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{Path('meeting').absolute()}", rank=rank, world_size=3)
    dist.all_reduce(torch.zeros(4))
    if rank == 2:
        time.sleep(600)
    # Gloo's thread wakes the caller before it notes the end, and until then a dump shows this rank stuck.
    while not json.loads(c10d._dump_fr_trace_json())["entries"][0]["retired"]:
        time.sleep(0.01)
    dist.all_reduce(torch.zeros(8), async_op=True)
    Path(f"pickle/dump_{rank}").write_bytes(c10d._dump_fr_trace())
    Path(f"json/dump_{rank}").write_bytes(c10d._dump_fr_trace_json())
    Path(f"done_{rank}").touch()
    time.sleep(600)


os.mkdir("pickle")
os.mkdir("json")
children = [os.fork() or work(rank) for rank in range(3)]
while not (Path("done_0").exists() and Path("done_1").exists()):
    time.sleep(0.05)
for child in children:
    os.kill(child, signal.SIGKILL)
