import os

import polars
import pytest
from harness import agent, stop
from toolchain import APART

RANKS = 3
OPTIONS = {
    "openmpi": ["--oversubscribe", "--mca", "btl", "self,sm", *(["--allow-run-as-root"] * (os.geteuid() == 0))],
    "mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"],
}


@pytest.mark.parametrize(("mpi", "source"), [("openmpi", "openmpi"), ("mpich", "pmi")])
@pytest.mark.parametrize("job", [None, "007"])
def test_two_runs_of_an_mpi_job_are_whole_and_apart(site, build, mpi, source, job):
    prefix = APART / mpi
    [library] = (prefix / "lib").glob("libmpi.so.??")
    program = build("programs/mpi_ranks.c", f"-isystem{prefix}/include", library, f"-Wl,-rpath,{prefix}/lib")
    server = site.serve()
    environment = agent(server.port, rank=None, GPUTRACE_JOB=job, LD_LIBRARY_PATH=prefix / "lib")
    for _ in range(2):
        result = site.call(prefix / "bin" / "mpirun", *OPTIONS[mpi], "-n", RANKS, program, env=environment)
        assert result.stdout == "3\n"
    stop(server)

    runs = site.query("SELECT DISTINCT job, attempt FROM processes ORDER BY ALL")
    assert len(runs) == 2
    assert job is None or runs == [("007", 0), ("007", 1)]
    assert site.query("SELECT source, world_size, count(*) FROM processes GROUP BY ALL") == [(source, RANKS, 2 * RANKS)]
    assert site.value("SELECT count(DISTINCT (job, attempt, parent_pid)) FROM processes") == 2

    every_step = [(*run, rank, step) for run in runs for rank in range(RANKS) for step in range(5)]
    assert site.query("SELECT job, attempt, rank, step FROM steps ORDER BY ALL") == every_step
    expected = [(*key, f"rank {key[2]} step {key[3]}") for key in every_step]
    columns = ["job", "attempt", "rank", "step", "name"]
    assert site.query(f"SELECT {', '.join(columns)} FROM ranges WHERE name LIKE 'rank%' ORDER BY ALL") == expected
    ranges = polars.scan_parquet(site.store / "ranges").filter(polars.col("name").str.starts_with("rank"))
    assert sorted(ranges.select(columns).collect().rows()) == expected
