"""What the agent's benchmarks share: an aggregator, the variables that trace a program, and a C compiler."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
from figure import BUILD, ROOT


@dataclass
class Aggregator:
    address: str
    store: Path
    cpu_seconds: float = 0
    mib: float = 0

    def count(self, table: str) -> int:
        return count_rows((self.store / table).rglob("*.parquet"))


def count_rows(files: Iterable[Path]) -> int:
    sql = "SELECT sum(num_rows) FROM parquet_file_metadata(?)"
    [(count,)] = duckdb.execute(sql, [[str(file) for file in files]]).fetchall()
    return int(count)


@contextmanager
def serving(store: Path) -> Iterator[Aggregator]:
    command = [str(BUILD / "gputrace"), "serve", "--store", str(store), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={}) as server:
        assert server.stdout
        aggregator = Aggregator(server.stdout.readline().split()[-1], store)
        try:
            yield aggregator
        finally:
            server.terminate()
            usage = os.wait4(server.pid, 0)[2]
            aggregator.cpu_seconds = usage.ru_utime + usage.ru_stime
            aggregator.mib = usage.ru_maxrss / 1024


def variables(folder: Path, collector: str, spool: str = "spool") -> dict[str, str]:
    environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(folder)}
    if collector:
        environment |= {"LD_PRELOAD": str(BUILD / "libgputrace.so"), "GPUTRACE_COLLECTOR": collector}
        environment |= {"GPUTRACE_RANK": "0", "GPUTRACE_SPOOL": str(folder / spool)}
    return environment


def compile_c(source: str, output: Path, *flags: str) -> None:
    [headers] = ROOT.glob(".venv/apart/cuda13.5/lib/*/site-packages/nvidia/cu13/include")
    subprocess.run(
        ["cc", "-O2", "-D_GNU_SOURCE", f"-I{headers}", ROOT / source, "-o", output, *flags, "-ldl"], check=True
    )
