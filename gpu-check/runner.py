"""Runs a job with or without gputrace, and gives what it and the store say."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LIMIT_SECONDS = 150

Row = dict[str, Any]


@dataclass
class Claim:
    text: str
    holds: bool
    evidence: object


@dataclass
class Run:
    status: int
    log: str
    store: Path
    result: Row
    tables: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    report: Row = field(default_factory=dict)

    def within(self, name: str, table: str) -> list[Row]:
        """The device work that was launched within the ranges of that name."""
        spans = [(row["start_ns"], row["duration_ns"]) for row in self.tables["ranges"] if row["name"] == name]
        inside = {
            call["correlation"]
            for call in self.tables["calls"]
            if any(0 <= (call["start_ns"] or 0) - start <= duration for start, duration in spans)
        }
        return [row for row in self.tables[table] if row["correlation"] in inside]

    def gaps(self) -> list[str]:
        return [f"{gap['source']} {gap['reason']}: {gap['detail'][:200]}" for gap in self.tables["gaps"]]

    def findings(self) -> list[tuple[str, list[int]]]:
        return [(finding["kind"], finding["ranks"]) for finding in self.report.get("findings", [])]


@dataclass
class Runner:
    build: Path
    device: str
    folder: Path

    def run(
        self,
        script: str,
        scene: str,
        traced: bool = True,
        read: bool = True,
        under: Sequence[str] = (),
        **variables: str,
    ) -> Run:
        folder = Path(tempfile.mkdtemp(prefix=f"{scene}-", dir=self.folder))
        store, output, log = folder / "store", folder / "result.json", folder / "log.txt"
        tracer = [str(self.build / "gputrace"), "run", "--store", str(store), "--"] if traced else []
        command = [*tracer, *under, sys.executable, str(HERE / script), scene, self.device, str(output)]
        environment = {name: value for name, value in os.environ.items() if name != "GPUTRACE_COLLECTOR"}
        # Most claims are checked against kernels. A job that gives orders needs the other two.
        environment |= {"GPUTRACE_RECORD": "+kernels", "CHECKED_BUILD": str(self.build), "CHECKED_STORE": str(store)}
        with log.open("w") as stream:
            job = subprocess.Popen(
                command, stdout=stream, stderr=stream, env=environment | variables, start_new_session=True
            )
        try:
            job.wait(LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
        run = Run(job.wait(), log.read_text(), store, json.loads(output.read_text()) if output.exists() else {})
        if run.status not in (0, -9):
            print(f"The {scene} run ended with {run.status}:\n{run.log[-1500:]}")
        if traced and read:
            run.tables |= json.loads(subprocess.check_output([self.build / "gputrace-dump", store]))
            report = subprocess.run([self.build / "gputrace", "report", store, "--json"], capture_output=True)
            run.report = json.loads(report.stdout or "{}")
        return run
