"""Checks gputrace on a real GPU, and prints PASS or FAIL for each claim. It needs only PyTorch."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import claims
from runner import HERE, Claim, Runner

Group = Callable[[Runner], Iterator[Claim]]

# These compare no times, and so run at once.
TOGETHER: list[Group] = [claims.default, claims.driver, claims.memory, claims.code, claims.graphs]
IN_TURN: list[Group] = [claims.training, claims.profiler, claims.kills, claims.nccl, claims.hang, claims.tools]
NAMES = [*(group.__name__ for group in IN_TURN + TOGETHER), "overhead"]


def count_failures(found: Iterable[Claim]) -> int:
    failures = 0
    for claim in found:
        print(f"{'PASS' if claim.holds else 'FAIL'}  {claim.text}: {str(claim.evidence)[:1000]}", flush=True)
        failures += not claim.holds
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE, help="the folder with the binaries")
    parser.add_argument("--keep", type=Path, help="keep the stores and logs in this folder")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="the groups of claims to check")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of timed runs")
    parser.add_argument("--record", default="", help="GPUTRACE_RECORD for the timed runs")
    parser.add_argument("--device", default="cuda", help="cpu tries the script itself; the GPU claims then fail")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as pool:
        runner = Runner(arguments.build.resolve(), arguments.device, (arguments.keep or Path(temporary)).resolve())
        runner.folder.mkdir(parents=True, exist_ok=True)
        in_turn, together = (
            [one for one in groups if one.__name__ in arguments.only] for groups in (IN_TURN, TOGETHER)
        )
        failures = sum(count_failures(group(runner)) for group in in_turn)
        failures += sum(map(count_failures, pool.map(lambda group: list(group(runner)), together)))
        if "overhead" in arguments.only:
            failures += count_failures(claims.overhead(runner, arguments.rounds, arguments.record))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
