"""Jobs of one PyTorch process."""

import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from scenes import AFTER, COPY_BYTES, LEAKED_BYTES, REGION, REPLAYS, STEPS, WARM_UP, Result, play
from torch import nn


def transformer(device: str, width: int, layers: int, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 16, 4 * width, dropout=0, batch_first=True, device=device, dtype=dtype)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def trainer(model: nn.Module, inputs: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    for _ in range(WARM_UP):
        step()
    finish(inputs.device.type)
    return step


def small_trainer(device: str) -> Callable[[], None]:
    width = 1024 if device == "cuda" else 16
    return trainer(transformer(device, width, 4, torch.float32), torch.randn(16, width // 2, width, device=device))


def finish(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def measured(device: str, step: Callable[[], None], name: str = REGION) -> None:
    with torch.profiler.record_function(name):
        for _ in range(STEPS):
            step()
        torch.zeros(COPY_BYTES, dtype=torch.uint8).to(device).cpu()
        finish(device)


def plain(device: str) -> Result:
    measured(device, small_trainer(device))
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    if device != "cuda":
        return {"device": device, "torch": torch.__version__}
    time.sleep(2)
    reserved = torch.cuda.memory_reserved()
    return {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "reserved": reserved}


def profiled(device: str) -> Result:
    step, profiles = small_trainer(device), []
    for _ in range(2):
        with torch.profiler.profile() as profile:
            measured(device, step)
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        kernels = [event for event in events if event.get("cat") == "kernel"]
        profiles.append({"names": [one["name"] for one in kernels], "total_us": sum(one["dur"] for one in kernels)})
        time.sleep(2 if device == "cuda" else 0)
        measured(device, step, AFTER)
    return {"profiles": profiles}


def order(record: str) -> None:
    gputrace, deadline = Path(os.environ["CHECKED_BUILD"], "gputrace"), time.monotonic() + 30
    # It is refused until the job is in the store.
    while subprocess.run([gputrace, "capture", os.environ["CHECKED_STORE"], f"--record={record}"]).returncode:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The order {record} was not taken.")
        time.sleep(1)
    time.sleep(2)


def asked(device: str) -> Result:
    step, values = small_trainer(device), torch.ones(1024, device=device)
    replays: list[Callable[[], None]] = []
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            values.add_(1)
        replays = [graph.replay] * REPLAYS
    order("+kernels")
    with torch.profiler.record_function(REGION):
        for work in [step] * STEPS + replays:
            work()
        finish(device)
    time.sleep(1)
    order("-kernels")
    measured(device, step, AFTER)
    return {"value": values[0].item()}


def leaking(device: str) -> Result:
    step, kept = small_trainer(device), []
    for _ in range(20):
        step()
        kept.append(torch.ones(LEAKED_BYTES, dtype=torch.uint8, device=device))
    with contextlib.suppress(RuntimeError):
        torch.empty(1 << 46, dtype=torch.uint8, device=device)
    return {"allocated": torch.cuda.memory_allocated()}


def killed(device: str) -> Result:
    measured(device, small_trainer(device))
    time.sleep(3)
    os.kill(os.getpid(), 9)
    return {}


def stuck(device: str) -> Result:
    torch.ones(1, device=device)
    threading.Timer(7, os.kill, (os.getpid(), 9)).start()
    torch.cuda._sleep(40_000_000_000)  # type: ignore[no-untyped-call]
    finish(device)
    return {}


def compiled(device: str) -> Result:
    import triton_kernel

    values = torch.randn(1024, 1024, device=device, dtype=torch.bfloat16)
    fused = torch.compile(lambda values: (values.sin() + 1).relu())
    fused(values)
    with torch.profiler.record_function(REGION):
        fused(values @ values)
        triton_kernel.double[(4,)](values, 256)
        finish(device)
    return {}


def count_nodes(graph: torch.cuda.CUDAGraph) -> int:
    count = ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(count))
    return count.value


def graphs(device: str) -> Result:
    values, graph = torch.ones(1024, device=device), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        # Slowly, so that the agent flushes CUPTI and reads NVML meanwhile.
        for _ in range(10):
            values.add_(1)
            time.sleep(0.25)
    with torch.profiler.record_function(REGION):
        for _ in range(REPLAYS):
            graph.replay()
        finish(device)
    result = {"nodes": count_nodes(graph), "value": values[0].item()}
    with torch.profiler.profile() as profile:
        graph.replay()
        finish(device)
    return result | {"profiled": sum(event.device_type.name == "CUDA" for event in profile.events())}


def median_seconds(device: str, work: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        finish(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def timed(device: str) -> Result:
    token = torch.randn(1, 1, 2048, device=device, dtype=torch.bfloat16)
    decoder, graph = transformer(device, 2048, 24, token.dtype).eval(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        decoder(token)
        with torch.cuda.graph(graph):
            decoder(token)
    decoding = median_seconds(device, graph.replay, 1000)
    launching = median_seconds(device, lambda: [token.add_(0) for _ in range(1000)], 50) / 1000
    inputs = torch.randn(8, 1024, 2048, device=device, dtype=token.dtype)
    training = median_seconds(device, trainer(transformer(device, 2048, 12, token.dtype), inputs), 50)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {"training": training, "decoding": decoding, "launching": launching, "mib": pages / 256}


if __name__ == "__main__":
    play(plain, asked, profiled, leaking, killed, stuck, compiled, graphs, timed)
