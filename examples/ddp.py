"""A small data-parallel training job. It knows nothing of gputrace.

gputrace run -- torchrun --nproc-per-node 4 examples/ddp.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

BATCH = 32
FEATURES = 256


def join_job() -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--slow-rank", type=int, help="this rank sleeps for 100 ms in each step")
    arguments = parser.parse_args()
    steps = arguments.steps

    device = join_job()
    torch.manual_seed(dist.get_rank())
    samples = torch.randn(steps * BATCH, FEATURES)
    loader = DataLoader(TensorDataset(samples, samples.sum(1, keepdim=True)), batch_size=BATCH, num_workers=1)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(FEATURES, 512), nn.ReLU(), nn.Linear(512, 1)).to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    for inputs, targets in loader:
        if dist.get_rank() == arguments.slow_rank:
            time.sleep(0.1)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
        with torch.profiler.record_function("backward"):
            loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    if dist.get_rank() == 0:
        print(f"loss after {steps} steps: {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
