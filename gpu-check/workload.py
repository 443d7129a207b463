"""The CUDA work that check.py traces. It writes what it did to a JSON file."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

STEPS = 5
WARM_UP = 3
TIMED_STEPS = 60
COPY_BYTES = 1_234_567
REGION = "measured"


def trainer(device: torch.device, width: int) -> Callable[[], None]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = torch.randn(16, width // 2, width, device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    for _ in range(WARM_UP):
        step()
    finish(device)
    return step


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def measured(device: torch.device, step: Callable[[], None]) -> None:
    with torch.profiler.record_function(REGION):
        for _ in range(STEPS):
            step()
        torch.zeros(COPY_BYTES, dtype=torch.uint8).to(device).cpu()
        finish(device)


def plain(device: torch.device, step: Callable[[], None]) -> dict[str, Any]:
    measured(device, step)
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    return {"device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu", "torch": torch.__version__}


def profiled(device: torch.device, step: Callable[[], None]) -> dict[str, Any]:
    with torch.profiler.profile() as profile:
        measured(device, step)
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    return {"names": [kernel["name"] for kernel in kernels], "total_us": sum(kernel["dur"] for kernel in kernels)}


def timed(device: torch.device, step: Callable[[], None]) -> dict[str, Any]:
    seconds = []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        step()
        finish(device)
        seconds.append(time.perf_counter() - start)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {"step_seconds": statistics.median(seconds), "peak_kib": int(peak.split()[1])}


def killed(device: torch.device, step: Callable[[], None]) -> dict[str, Any]:
    measured(device, step)
    time.sleep(3)
    os.kill(os.getpid(), 9)
    return {}


def main() -> None:
    modes = {mode.__name__: mode for mode in (plain, profiled, timed, killed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    step = trainer(arguments.device, 1024 if arguments.device.type == "cuda" else 16)
    arguments.output.write_text(json.dumps(modes[arguments.mode](arguments.device, step)))


if __name__ == "__main__":
    main()
