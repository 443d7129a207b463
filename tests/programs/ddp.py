"""DDP whose ranges say which rank and step PyTorch thinks they are in."""

import nvtx
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

STEPS = 6


class Samples(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        with nvtx.annotate("load", domain="loader"):
            return torch.full((4,), float(index))


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, inputs in enumerate(DataLoader(Samples(), num_workers=2)):
    optimizer.zero_grad()
    with torch.profiler.record_function(f"rank {rank} step {step}"):
        model(inputs).sum().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
