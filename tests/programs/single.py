"""One process: a nested optimizer, torch.profiler beside the agent, and a result to compare."""

import torch


class Wrapped(torch.optim.SGD):
    def step(self):
        return super().step()


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
# Making one wraps its class's step in a range, so the subclass's step is then reported twice.
torch.optim.SGD(model.parameters(), lr=0.1)
optimizer = Wrapped(model.parameters(), lr=0.1)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
print(model.weight.tolist(), sorted(event.name for event in profile.events()))
