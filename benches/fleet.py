"""One replica under a job of up to 10,000 ranks in summary mode."""

import json
import os
import resource
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
from figure import BUILD, ROOT, Figure
from rig import compile_c, count_rows

KERNELS = 170
MOST = int(os.environ.get("GPUTRACE_BENCH_RANKS", 10_000))
TRACES = ["h100-with-memory", "b200-custom-all-reduce", "a100-with-collective-fields", "two-of-128-ranks"]
DETAIL_TABLES = {"kernels"}
# Agents send one capture in this many seconds, and the load sends one however short it is.
CAPTURE_EVERY = 1800
# Compaction follows 5 minutes later, so the last 10 of 30 minutes have all of it.
HOUR_CLOSES_AT = 900


@dataclass
class Run:
    store: Path
    load: dict[str, Any] = field(default_factory=dict)
    began_ns: int = field(default_factory=time.time_ns)
    cpu_seconds: float = 0
    # The server's resident MiB, each second.
    mib: list[float] = field(default_factory=list)
    # Each line of its log, with when it came.
    log: list[tuple[int, dict[str, Any]]] = field(default_factory=list)

    def files(self, tables: set[str]) -> list[Path]:
        return [file for table in tables for file in (self.store / table).glob("job=fleet/**/*.parquet")]

    def tables(self) -> set[str]:
        return {folder.parent.name for folder in self.store.glob("*/job=fleet")} - {"findings"}

    def rows_not_stored_once(self) -> int:
        return abs(int(self.load["rows"]) - count_rows(self.files(self.tables())))


def real_kernels(folder: Path) -> Path:
    """The kernels that ran most often in the shared traces, each with the times that it took."""
    output, store = folder / "kernels.json", folder / "real"
    if not output.exists():
        for name in TRACES:
            trace = ROOT.parent / "shared" / "traces" / "kineto" / name
            subprocess.run([BUILD / "gputrace", "import", "--store", store, trace], check=True, capture_output=True)
        sql = """SELECT name, list(duration_ns)[:500] FROM read_parquet(?) WHERE duration_ns > 0
            AND category = 'compute' GROUP BY name ORDER BY count(*) DESC, name LIMIT ?"""
        kernels = duckdb.execute(sql, [str(store / "kernels" / "**" / "*.parquet"), KERNELS]).fetchall()
        assert len(kernels) == KERNELS, len(kernels)
        output.write_text(json.dumps(kernels))
    return output


def clock_whose_hour_closes(folder: Path, in_seconds: int) -> dict[str, str]:
    # Backwards, so that no file seems older than it is.
    shift = -(int(time.time() + in_seconds) % 3600)
    compile_c("benches/shifted_clock.c", folder / "shifted_clock.so", "-shared", "-fPIC", f"-DSHIFT_SECONDS={shift}")
    return {"LD_PRELOAD": str(folder / "shifted_clock.so")}


def play(
    folder: Path, ranks: int, seconds: int, options: Sequence[str] = (), kill_at: int = 0, hour_closes_at: int = 0
) -> Run:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    run, kernels = Run(folder / f"fleet-{time.monotonic_ns()}"), real_kernels(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    stack, env = ExitStack(), clock_whose_hour_closes(folder, hour_closes_at) if hour_closes_at else {}

    def follow_log(server: subprocess.Popen[str]) -> None:
        for line in server.stderr or []:
            run.log.append((time.time_ns(), json.loads(line)))

    def serve() -> subprocess.Popen[str]:
        flags = ["--store", str(run.store), "--listen", address, "--detail", "summary", "--log-format", "json"]
        pipe = subprocess.PIPE
        server = subprocess.Popen([BUILD / "gputrace", "serve", *flags], stdout=pipe, stderr=pipe, text=True, env=env)
        stack.callback(server.kill)
        assert server.stdout
        server.stdout.readline()
        threading.Thread(target=follow_log, args=[server], daemon=True).start()
        return server

    def reap(server: subprocess.Popen[str]) -> None:
        usage = os.wait4(server.pid, 0)[2]
        server.returncode = 0
        run.cpu_seconds += usage.ru_utime + usage.ru_stime
        run.mib.append(usage.ru_maxrss / 1024)

    with stack:
        server = serve()
        command = [str(BUILD / "gputrace-benches"), "fleet", address, str(kernels), f"--ranks={ranks}"]
        load = subprocess.Popen([*command, f"--seconds={seconds}", *options], stdout=subprocess.PIPE, env=env)
        stack.callback(load.kill)
        while load.poll() is None:
            time.sleep(1)
            run.mib.append(int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) / 256)
            if len(run.mib) == kill_at + 15 * ranks // 10_000 and kill_at:
                server.kill()
                reap(server)
                server = serve()
        run.load = json.loads(load.communicate()[0])
        server.terminate()
        reap(server)
    return run


def fleet_sizes(folder: Path) -> Iterator[Figure]:
    seconds = 90
    for ranks in (100, 1000, MOST):
        run = play(folder, ranks, seconds)
        yield Figure(f"{ranks:,} ranks in summary mode, cores", run.cpu_seconds / seconds, "", at_most=2)
        yield Figure("  peak memory", max(run.mib), "MiB", at_most=2048)
        yield Figure("  acknowledged, p99", run.load["p99_s"], "s", at_most=10)
        yield Figure("  rows not stored exactly once", run.rows_not_stored_once(), "", at_most=0)
        # Only here does each rank have rows of its own.
        if ranks == 100:
            usual, captured = (
                sum(file.stat().st_size for file in run.files(tables))
                for tables in (run.tables() - DETAIL_TABLES, DETAIL_TABLES)
            )
            records = sum(file.stat().st_size for file in run.store.glob("_gputrace/**/*") if file.is_file())
            stored = ((usual + records) / seconds + captured / CAPTURE_EVERY) / ranks
            yield Figure("  stored, a rank and step", stored, "B", at_most=2000)


def fleet_reconnects(folder: Path) -> Iterator[Figure]:
    run = play(folder, MOST, 90, kill_at=45)
    yield Figure(f"{MOST:,} ranks through SIGKILL, connections", run.load["connections"], "", at_least=2 * MOST)
    yield Figure("  peak memory", max(run.mib), "MiB", at_most=2048)
    yield Figure("  acknowledged, p99", run.load["p99_s"], "s")
    yield Figure("  rows not stored exactly once", run.rows_not_stored_once(), "", at_most=0)


def fleet_hangs(folder: Path) -> Iterator[Figure]:
    run = play(folder, MOST, 100, ["--hang-at=60", "--stall=10"])
    findings = [(time_ns, line) for time_ns, line in run.log if line.get("kind") not in (None, "incomplete")]
    right = [time_ns for time_ns, line in findings if (line["kind"], line["ranks"]) == ("hang", [run.load["culprit"]])]
    late = (min(right, default=float("inf")) - run.load["stall_passed_ns"]) / 1e9
    yield Figure(f"A hang among {MOST:,} is named, after the stall", late, "s", at_most=15)
    yield Figure("  other findings", len(findings) - len(right), "", at_most=0)
    yield Figure("  peak memory", max(run.mib), "MiB", at_most=2048)


def fleet_soak(folder: Path) -> Iterator[Figure]:
    run = play(folder, MOST, 1800, hour_closes_at=HOUR_CLOSES_AT)
    early, late = max(run.mib[300:900]), max(run.mib[-601:-1])
    yield Figure(f"{MOST:,} ranks for 30 minutes, peak memory", max(run.mib), "MiB", at_most=2048)
    for minute in range(0, 30, 5):
        usual = statistics.median(run.mib[60 * minute : 60 * (minute + 5)])
        yield Figure(f"  the median of minutes {minute} to {minute + 5}", usual, "MiB")
    yield Figure("  the last 10 minutes' peak against minutes 5 to 15", late / early, "times", at_most=1.1)
    early, late = statistics.median(run.mib[300:600]), statistics.median(run.mib[-121:-1])
    yield Figure("  the last 2 minutes' median against minutes 5 to 10", late / early, "times", at_most=1.1)
    compactions = [time_ns for time_ns, line in run.log if line["message"].startswith("compacted")]
    yield Figure("  passes that compacted", len(compactions), "", at_least=1)
    yield Figure("  the last ended at minute", (max(compactions, default=run.began_ns) - run.began_ns) / 60e9, "")
    yield Figure("  acknowledged, p99", run.load["p99_s"], "s", at_most=10)
    worst, minute = max((wait, minute) for minute, wait in enumerate(run.load["worst_s_by_minute"], 1))
    yield Figure(f"  at worst, in minute {minute}", worst, "s")
    yield Figure("  rows not stored exactly once", run.rows_not_stored_once(), "", at_most=0)


BENCHMARKS = [fleet_sizes, fleet_reconnects, fleet_hangs]
