"""What the agent costs a PyTorch step of small operators."""

import importlib.util
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from figure import ROOT, SCALE, Figure
from rig import compile_c, serving, variables

# Two runs of one program differ by a percent or so, by where their memory happens to lie.
SETS = 5
ROUNDS = 150
# Of `at::RecordScope`, for an empty callback.
SCOPES = {"ranges": "[7] = true", "operators": "true, true", "timed": "true, true"}
TRACED = [
    *({"GPUTRACE_RECORD": record} for record in ("", "+ops", "+host_memory", "+shapes,+stacks,+host_memory")),
    # This turns off the shortcut through autograd's needless work, which wins back what the agent costs.
    *({"GPUTRACE_RECORD": record, "GPUTRACE_TRUST_PYTORCH": "1"} for record in ("", "+ops")),
]


class Times(NamedTuple):
    """CPU time: of the median step, and so far."""

    step_ns: float
    own_thread_ns: float
    all_threads_ns: float


def ask(process: "subprocess.Popen[str]", steps: int) -> Times:
    assert process.stdin
    assert process.stdout
    print(steps, file=process.stdin, flush=True)
    return Times(*map(float, process.stdout.readline().split()))


def take_turns(ways: list[dict[str, str]], rounds: int, steps: int) -> list[list[Times]]:
    """A process for each set of variables, all on one core. The first tenth of the rounds warms them up."""
    command, pipe = [sys.executable, str(ROOT / "benches" / "torch_steps.py")], subprocess.PIPE
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)) for env in ways
        ]
        # In a fixed order, each would always pay for what the one before it left running.
        turns = (random.Random(seed).sample(processes, len(processes)) for seed in range(rounds))
        answers = [{process: ask(process, steps) for process in order} for order in turns]
        return [[answer[process] for process in processes] for answer in answers[rounds // 10 :]]


def one_set(folder: Path, collector: str) -> list[float]:
    """The untraced step's time, then each other's over it."""
    [probing] = ROOT.glob(".venv/apart/probing/lib/*/site-packages")
    untraced = variables(folder, "")
    ways = [untraced, *(untraced | {"LOAD": str(folder / f"{scope}.so")} for scope in SCOPES)]
    ways += [untraced | {"PYTHONPATH": str(probing), "PROBING": "1", "PROBING_TORCH_PROFILING": "on"}]
    traced = variables(folder, collector)
    ways += [traced | settings | {"GPUTRACE_JOB": f"job{at}"} for at, settings in enumerate(TRACED)]
    rounds = [[answer.step_ns for answer in answers] for answers in take_turns(ways, ROUNDS, 5)]
    shares = [statistics.median(times[way] / times[0] - 1 for times in rounds) for way in range(1, len(ways))]
    return [statistics.median(times[0] for times in rounds), *shares]


def compile_empty_callbacks(folder: Path) -> None:
    torch = importlib.util.find_spec("torch")
    assert torch
    library = Path(str(torch.origin)).parent / "lib" / "libtorch_cpu.so"
    for name, scopes in SCOPES.items():
        flags = [f"-DSCOPES={scopes}", f"-DTIMED={int(name == 'timed')}", "-shared", "-fPIC", str(library)]
        compile_c("benches/empty_callback.c", folder / f"{name}.so", *flags)


def step_cost(folder: Path) -> Iterator[Figure]:
    compile_empty_callbacks(folder)
    with serving(folder / "pytorch") as aggregator:
        sets = [one_set(folder, aggregator.address) for _ in range(SETS)]
    step_ns, least, empty, timed, probing, *ours = map(statistics.median, zip(*sets))
    defaults, ops, host_memory, everything, long_way, ops_the_long_way = ours
    yield Figure("A PyTorch step of small operators", step_ns / 1e6, "ms")
    yield Figure("  added by the defaults", 100 * defaults, "%", at_most=0.5)
    yield Figure("  by those without the shortcut", 100 * long_way, "%")
    yield Figure("  by an empty callback on user ranges", 100 * least, "%")
    yield Figure("  by probing, with its profiling of PyTorch", 100 * probing, "%")
    yield Figure("  by an empty callback on operators", 100 * empty, "%")
    yield Figure("  by one that only reads the clock, against that", timed / empty, "times")
    yield Figure("  by +ops over the defaults, against that", (ops - defaults) / empty, "times", at_most=1.25)
    yield Figure("  the same without the shortcut", (ops_the_long_way - long_way) / empty, "times")
    yield Figure("  by +host_memory", 100 * host_memory, "%")
    yield Figure("  by +shapes,+stacks,+host_memory", 100 * everything, "%")
    yield Figure("  gaps", aggregator.count("gaps"), "", at_most=0)


def beside_the_profiler(folder: Path) -> Iterator[Figure]:
    rounds, steps = 40 * SCALE, 50
    compile_empty_callbacks(folder)
    untraced = variables(folder, "")
    with serving(folder / "operators") as aggregator:
        ways = [untraced, variables(folder, aggregator.address) | {"GPUTRACE_RECORD": "+ops"}]
        ways += [untraced | {"LOAD": str(folder / "timed.so")}, untraced | {"PROFILE_TO": str(folder / "p.json")}]
        first, *_, last = take_turns(ways, rounds, steps)
    events = aggregator.count("ranges") / rounds * (rounds - rounds // 10 - 1)
    bare_ns, *others = (after.all_threads_ns - before.all_threads_ns for before, after in zip(first, last))
    our_ns, least_ns, their_ns = (total_ns - bare_ns for total_ns in others)
    bare_ns, traced_ns, *_ = (after.own_thread_ns - before.own_thread_ns for before, after in zip(first, last))
    yield Figure("+ops, CPU time of all threads an event", our_ns / events, "ns")
    yield Figure("  torch.profiler and its export", their_ns / events, "ns")
    yield Figure("  against that", 100 * our_ns / their_ns, "%", at_most=10)
    yield Figure("  the job's thread alone, against that", 100 * (traced_ns - bare_ns) / their_ns, "%")
    yield Figure("  a callback that only reads the clock, against that", 100 * least_ns / their_ns, "%")
    yield Figure("  gaps", aggregator.count("gaps"), "", at_most=0)


BENCHMARKS = (step_cost, beside_the_profiler)
