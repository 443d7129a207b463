"""Benchmarks of `import` and `report`."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from figure import BUILD, ROOT, Figure

GPUTRACE = str(BUILD / "gputrace")
REAL_TRACE = ROOT.parent / "shared" / "traces" / "kineto" / "rank-3-of-8"
LARGE_TRACE_BYTES = 2_000_000_000
ROUNDS = 5
LOAD_WITH_HTA = """
import sys, time
from hta.trace_analysis import TraceAnalysis
began = time.perf_counter()
TraceAnalysis(trace_dir=sys.argv[1])
print(time.perf_counter() - began)
"""
# An operator, its launch, its kernel and the arrow between them, as Kineto writes them.
LAUNCH = """\
{"ph": "X", "cat": "cpu_op", "name": "aten::op%(name)d", "pid": 9, "tid": 9, "ts": %(ts)d.125, "dur": 18.5, \
"args": {"External id": %(id)d, "Ev Idx": %(id)d}},
{"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "ts": %(ts)d.875, "dur": 6.25, \
"args": {"External id": %(id)d, "cbid": 211, "correlation": %(id)d}},
{"ph": "X", "cat": "kernel", "name": "void at::native::elementwise_kernel<4, Functor%(name)d<float>>(int)", \
"pid": 0, "tid": 7, "ts": %(ts)d.999, "dur": %(dur).3f, "args": {"External id": %(id)d, "device": 0, "stream": 7, \
"correlation": %(id)d, "registers per thread": 32, "grid": [512, 1, 1], "block": [128, 1, 1]}},
{"ph": "f", "id": %(id)d, "pid": 0, "tid": 7, "ts": %(ts)d.999, "cat": "ac2g", "name": "ac2g", "bp": "e"},
"""


def measure(*command: object, **environment: str) -> tuple[float, float, str]:
    """Its wall time, its peak memory in MiB, and its output."""
    began = time.perf_counter()
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, words)
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


def beside_hta(folder: Path) -> Iterator[Figure]:
    if not REAL_TRACE.exists():
        print("NOT RUN: the comparison with HolisticTraceAnalysis needs ../shared")
        return
    [packages] = ROOT.glob(".venv/apart/hta/lib/*/site-packages")
    ours, theirs = [], []
    for index in range(ROUNDS):
        store = folder / f"beside-{index}"
        imported = measure(GPUTRACE, "import", "--store", store, REAL_TRACE)
        ours.append(imported[0] + measure(GPUTRACE, "report", store)[0])
        loaded = measure(sys.executable, "-c", LOAD_WITH_HTA, REAL_TRACE, PYTHONPATH=str(packages))
        theirs.append(float(loaded[2].split()[-1]))
    yield Figure("Import and report, of 109,123 real events", statistics.median(ours), "s")
    yield Figure("  against HTA loading them", statistics.median(theirs) / statistics.median(ours), "times", at_least=5)


def large_trace(folder: Path) -> Iterator[Figure]:
    path, rng, launches = folder / "large.json", random.Random(0), 0
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        while file.tell() < LARGE_TRACE_BYTES:
            for number in range(launches + 1, launches + 10_001):
                fields = {"id": number, "name": number % 200, "ts": 10**15 + 25 * number, "dur": 20 * rng.random()}
                file.write(LAUNCH % fields)
            launches += 10_000
        file.write("{}]}")
    seconds, mib, _ = measure(GPUTRACE, "import", "--store", folder / "large-trace", path)
    path.unlink()
    [job] = json.loads(measure(GPUTRACE, "jobs", folder / "large-trace", "--json")[2])
    yield Figure("Importing a 2 GB trace", seconds, "s")
    yield Figure("  peak memory", mib, "MiB", at_most=512)
    yield Figure("  events not stored", max(0, 3 * launches - job["rows"]), "", at_most=0)


def large_job(folder: Path) -> Iterator[Figure]:
    measure(BUILD / "gputrace-simulator", "large", folder / "large-job")
    runs = [measure(GPUTRACE, "report", folder / "large-job", "--json") for _ in range(3)]
    yield Figure("Report on 1,024 ranks and 1,000 steps", statistics.median(run[0] for run in runs), "s", at_most=10)
    yield Figure("  peak memory", max(run[1] for run in runs), "MiB", at_most=1024)
    named = json.loads(runs[0][2])["findings"][0]["ranks"]
    yield Figure("  ranks named wrongly or missed", len({517} ^ set(named)), "", at_most=0)


BENCHMARKS = (beside_hta, large_trace, large_job)
