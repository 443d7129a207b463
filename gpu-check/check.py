"""Checks gputrace on a real GPU, and prints PASS or FAIL for each claim. It needs only PyTorch."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from workload import COPY_BYTES, REGION, STEPS, WARM_UP

HERE = Path(__file__).resolve().parent
MAX_SLOWDOWN = 0.05
MAX_TIME_DIFFERENCE = 0.1

Row = dict[str, Any]


@dataclass
class Claim:
    text: str
    holds: bool
    evidence: object


@dataclass
class Run:
    status: int
    result: Row
    tables: dict[str, list[Row]]

    def measured(self, table: str) -> list[Row]:
        """The device work that was launched within the workload's measured range."""
        spans = [(row["start_ns"], row["duration_ns"]) for row in self.tables["ranges"] if row["name"] == REGION]
        inside = {
            call["correlation"]
            for call in self.tables["calls"]
            if any(0 <= (call["start_ns"] or 0) - start <= duration for start, duration in spans)
        }
        return [row for row in self.tables[table] if row["correlation"] in inside]


@dataclass
class Runner:
    build: Path
    device: str
    folder: Path

    def run(self, mode: str, traced: bool) -> Run:
        folder = Path(tempfile.mkdtemp(prefix=f"{mode}-", dir=self.folder))
        store, output = str(folder / "store"), folder / "result.json"
        command = [sys.executable, str(HERE / "workload.py"), mode, self.device, str(output)]
        tracer = [str(self.build / "gputrace"), "run", "--store", store, "--"] if traced else []
        environment = {name: value for name, value in os.environ.items() if name != "GPUTRACE_COLLECTOR"}
        with (folder / "log.txt").open("w") as log:
            status = subprocess.run([*tracer, *command], stdout=log, stderr=log, env=environment).returncode
        if status not in (0, -9):
            print(f"The {mode} run ended with {status}:\n{(folder / 'log.txt').read_text()[-2000:]}")
        tables = json.loads(subprocess.check_output([self.build / "gputrace-dump", store])) if traced else {}
        return Run(status, json.loads(output.read_text()) if output.exists() else {}, tables)


def name_differences(ours: Counter[str], theirs: Counter[str]) -> dict[str, int]:
    """Counts that differ, by name. Names that the profiler left mangled are compared in total."""
    mangled = Counter({name: count for name, count in theirs.items() if name.startswith("_Z") and name not in ours})
    extra, missing = ours - theirs, theirs - mangled - ours
    if not missing and sum(extra.values()) == sum(mangled.values()):
        return {}
    return {**extra, **{name: -count for name, count in (missing + mangled).items()}}


def against_the_profiler(run: Run, profile: Row) -> Iterator[Claim]:
    kernels = run.measured("kernels")
    ours, theirs = Counter(kernel["name"] for kernel in kernels), Counter[str](profile.get("names", []))
    differences = {name[:100]: count for name, count in name_differences(ours, theirs).items()}
    evidence = differences or f"{len(kernels)} kernels of {len(ours)} names"
    yield Claim("Kernel names and counts match torch.profiler", bool(kernels) and not differences, evidence)
    ratio = sum(kernel["duration_ns"] or 0 for kernel in kernels) / 1000 / (profile.get("total_us") or 1)
    yield Claim("Total kernel time is within 10% of its", abs(ratio - 1) <= MAX_TIME_DIFFERENCE, f"ratio {ratio:.3f}")


def of_the_trace(run: Run) -> Iterator[Claim]:
    tables, kernels = run.tables, run.measured("kernels")
    yield Claim("The job exits 0", run.status == 0, run.result)
    steps = sorted(step["step"] for step in tables["steps"])
    yield Claim("Every step is there once", steps == list(range(WARM_UP + STEPS)), steps)
    yield Claim("Nothing is reported missing", not tables["gaps"], [gap["detail"] for gap in tables["gaps"]])
    by_step = Counter(kernel["step"] for kernel in kernels)
    is_even = set(by_step) == set(range(WARM_UP, WARM_UP + STEPS)) and len(set(by_step.values())) == 1
    yield Claim("Each step has the kernels that it launched", is_even, dict(by_step))
    flags = Counter(kernel["flags"] for kernel in tables["kernels"] if kernel["flags"] & ~8)
    yield Claim("Every kernel has a time and a launch", bool(kernels) and not flags, f"flags {dict(flags)}")
    named = {(call["correlation"], call["kernel"]) for call in tables["calls"]}
    unnamed = sum((kernel["correlation"], kernel["name"]) not in named for kernel in kernels)
    yield Claim("Launches name their kernels", bool(kernels) and not unnamed, f"{unnamed} do not")
    copies = sorted(copy["kind"] for copy in run.measured("copies") if copy["bytes"] == COPY_BYTES)
    yield Claim("Copies have their direction and size", copies == ["device_to_host", "host_to_device"], copies)
    devices = {device["device"]: device["name"] for device in tables["devices"]}
    yield Claim("The device is described", 0 in devices and devices[0] == run.result.get("device"), devices)


def after_a_kill(run: Run, whole: Run) -> Iterator[Claim]:
    kept, expected = len(run.measured("kernels")), len(whole.measured("kernels"))
    yield Claim("SIGKILL loses no kernel that ended 3 s before", kept == expected > 0, f"{kept} of {expected}")


def overhead(runner: Runner, rounds: int) -> Iterator[Claim]:
    results = [[runner.run("timed", traced).result for traced in (False, True)] for _ in range(rounds)]
    if not all(result for pair in results for result in pair):
        yield Claim("The timed runs finish", False, results)
        return
    untraced = statistics.median(before["step_seconds"] for before, _ in results)
    slowdown = statistics.median(after["step_seconds"] / before["step_seconds"] for before, after in results) - 1
    added_mib = statistics.median(after["peak_kib"] - before["peak_kib"] for before, after in results) / 1024
    evidence = f"{slowdown:+.2%} of {untraced * 1000:.1f} ms; {added_mib:+.0f} MiB of host memory, CUPTI's included"
    yield Claim("A training step is at most 5% slower", slowdown <= MAX_SLOWDOWN, evidence)


def claims(runner: Runner, rounds: int) -> Iterator[Claim]:
    whole = runner.run("plain", traced=True)
    yield from of_the_trace(whole)
    yield from against_the_profiler(whole, runner.run("profiled", traced=False).result)
    yield from after_a_kill(runner.run("killed", traced=True), whole)
    both = runner.run("profiled", traced=True)
    seen = f"it saw {len(both.result.get('names', []))} kernels and gputrace {len(both.measured('kernels'))}"
    yield Claim("A job that starts torch.profiler still finishes", both.status == 0, seen)
    yield from overhead(runner, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE, help="the folder with the binaries")
    parser.add_argument("--keep", type=Path, help="keep the stores and logs in this folder")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of timed runs")
    parser.add_argument("--device", default="cuda", help="cpu tries the script itself; the GPU claims then fail")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    if arguments.device == "cuda" and not torch.cuda.is_available():
        print(f"FAIL  PyTorch {torch.__version__} finds no GPU")
        return 1
    failures = 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for claim in claims(Runner(arguments.build.resolve(), arguments.device, folder), arguments.rounds):
            print(f"{'PASS' if claim.holds else 'FAIL'}  {claim.text}: {claim.evidence}", flush=True)
            failures += not claim.holds
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
