import json
import sys
from pathlib import Path

import duckdb
import polars
import pytest
import torch
from harness import GPUTRACE, PROGRAMS, agent, eventually, finish

TORCHRUN = [Path(sys.executable).parent / "torchrun", "--standalone", "--local-addr", "127.0.0.1"]
RANKS, STEPS = 3, 6


def test_a_ddp_job_is_recorded_once_under_the_right_ranks(site):
    result = site.run(*TORCHRUN, "--nproc-per-node", RANKS, PROGRAMS / "ddp.py")

    every_step = [(rank, step) for rank in range(RANKS) for step in range(STEPS)]
    assert site.query("SELECT rank, step FROM steps ORDER BY ALL") == every_step
    named = site.query("SELECT rank, step, name FROM ranges WHERE name LIKE 'rank %' ORDER BY ALL")
    assert named == [(rank, step, f"rank {rank} step {step}") for rank, step in every_step]
    assert site.query("SELECT rank, step FROM collectives WHERE op = 'all_reduce' ORDER BY ALL") == every_step
    assert (
        site.query(f"SELECT rank, step FROM ranges WHERE kind = 'data' AND step < {STEPS} ORDER BY ALL") == every_step
    )
    assert site.query("SELECT rank FROM collectives WHERE op = 'barrier' ORDER BY ALL") == [(0,), (1,), (2,)]
    assert site.query("SELECT DISTINCT backend, timing FROM collectives") == [("gloo", "host")]
    assert site.value("SELECT count(DISTINCT (comm, seq, op, bytes, dtype)) = max(seq) + 1 FROM collectives")
    outside_their_step = """
        SELECT count(*) FROM ranges r JOIN steps s USING (process, step)
        WHERE r.start_ns < s.start_ns OR r.start_ns + r.duration_ns > s.start_ns + s.duration_ns"""
    assert site.value(outside_their_step) == 0

    # The launcher is not there at all, and the loaders' workers are there as helpers.
    processes = "SELECT role, rank, world_size, source, count(*) FROM processes GROUP BY ALL ORDER BY ALL"
    assert site.query(processes) == [
        ("helper", None, None, None, 2 * RANKS),
        *[("rank", rank, RANKS, "torchrun", 1) for rank in range(RANKS)],
    ]
    loads = "SELECT rank, attempt, domain, count(*) FROM ranges WHERE name = 'load' GROUP BY ALL"
    assert site.query(loads) == [(None, 0, "loader", RANKS * STEPS)]
    assert json.loads(site.value("SELECT versions FROM processes WHERE rank = 0"))["torch"] in torch.__version__
    assert site.query("SELECT * FROM gaps") == []
    assert site.leftovers() == []

    summed = "SELECT rank, name, sum(count), sum(total_ns) FROM summaries WHERE kind = 'collective'"
    counted = "SELECT rank, op, count(*), sum(duration_ns) FROM collectives"
    assert site.query(f"{summed} GROUP BY ALL ORDER BY ALL") == site.query(f"{counted} GROUP BY ALL ORDER BY ALL")

    assert f"{RANKS} of {RANKS} ranks" in result.stderr
    assert "nothing lost" in result.stderr
    pasted = duckdb.sql(result.stderr.splitlines()[-3]).fetchall()
    assert [row[:2] for row in pasted] == [(rank, STEPS) for rank in range(RANKS)]

    for table in (folder for folder in site.store.iterdir() if folder.is_dir() and folder.name != "_gputrace"):
        by_polars = polars.scan_parquet(table).collect()
        columns = ", ".join(f'"{name}"' for name in by_polars.columns)
        by_duckdb = duckdb.sql(f"SELECT {columns} FROM read_parquet('{table}/**/*.parquet')").fetchall()
        assert sorted(by_polars.rows(), key=repr) == sorted(by_duckdb, key=repr), table.name


def test_results_and_the_profiler_are_unchanged_and_a_nested_optimizer_makes_one_step(site, pytorch):
    command = [pytorch, PROGRAMS / "single.py"]
    untraced = site.start(*command)
    assert site.run(*command).stdout == finish(untraced).stdout
    assert site.value("SELECT count(*) FROM ranges WHERE name LIKE 'Optimizer.step#%'") == 6
    assert site.query("SELECT rank, step, source FROM steps ORDER BY step") == [
        (None, step, "optimizer") for step in range(3)
    ]


def test_a_threads_callbacks_are_handed_on_and_restored(site, pytorch):
    assert site.run(pytorch, PROGRAMS / "thread_state.py").stdout.split() == ["2", "1"]
    assert site.query("SELECT name FROM ranges WHERE kind = 'user'") == [("heard again",)]


SLURM_TASK = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_STEP_NUM_TASKS": 1}


@pytest.mark.parametrize(("method", "variables"), [("spawn", {}), ("fork", SLURM_TASK)])
def test_ranks_come_from_torch_distributed_when_variables_are_absent_or_wrong(site, method, variables):
    port = site.serve().port
    site.call(sys.executable, PROGRAMS / "spawned.py", method, env=agent(port, None, GPUTRACE_JOB=None, **variables))
    site.recover()
    assert site.query("SELECT rank, name FROM ranges WHERE kind = 'user' ORDER BY ALL") == [
        (rank, f"I am {rank}") for rank in range(3)
    ]
    places = "SELECT count(DISTINCT job), attempt, world_size, source, role FROM processes GROUP BY ALL"
    assert site.query(places) == [(1, 0, 3, "pytorch", "rank")]
    assert site.query("SELECT DISTINCT name FROM summaries WHERE kind = 'range'") == [("I am N",)]
    collected = """
        SELECT count(DISTINCT process) FROM ranges g JOIN ranges r USING (process)
        WHERE (g.kind, g.name, r.kind) = ('gc', 'gc full', 'user')
        AND g.start_ns - r.start_ns BETWEEN 0 AND r.duration_ns"""
    assert site.value(collected) == 3


def test_gloo_operations_have_their_group_number_size_and_type(site, pytorch):
    site.run(pytorch, PROGRAMS / "groups.py")
    assert site.query("SELECT rank, members, size, group_rank, backend FROM groups ORDER BY size, rank") == [
        (0, "0,2", 2, 0, "gloo"),
        (2, "0,2", 2, 1, "gloo"),
        *[(rank, "0-2", 3, rank, "gloo") for rank in range(3)],
    ]
    rows = """
        SELECT size, seq, op, peer, bytes, dtype, list(rank ORDER BY rank)
        FROM collectives JOIN groups USING (process, rank, comm) GROUP BY ALL ORDER BY ALL"""
    assert site.query(rows) == [
        (2, 0, "broadcast", None, 48, "float64", [0, 2]),
        *[
            row
            for seq in range(2)
            for row in [(2, seq, "recv", 0, 28, "float32", [2]), (2, seq, "send", 2, 28, "float32", [0])]
        ],
        *[(3, seq, "all_reduce", None, 4 * (seq + 1), "float32", [0, 1, 2]) for seq in range(4)],
        (3, 4, "all_gather", None, 120, "int64", [0, 1, 2]),
        (3, 5, "all_reduce", None, 32, "float32", [0, 1, 2]),
        (3, 6, "barrier", None, None, None, [0, 1, 2]),
    ]
    assert site.report()["findings"] == []


def test_fake_foreign_and_remade_groups_are_told_apart(site):
    site.run(sys.executable, PROGRAMS / "regroups.py")
    assert site.query("SELECT rank, world_size FROM processes ORDER BY ALL") == [(0, 2), (1, 2)]
    rows = """
        SELECT bytes, seq, members, list(group_rank ORDER BY rank)
        FROM collectives JOIN groups USING (process, rank, comm) GROUP BY comm, bytes, seq, members ORDER BY ALL"""
    assert site.query(rows) == [(4, 0, "0,1", [0, 1]), (8, 0, None, [1, 0]), (12, 0, "0,1", [0, 1])]


def test_a_type_that_gloo_lets_pass_is_a_mismatch(site):
    site.run(sys.executable, PROGRAMS / "groups.py", "mismatch")
    [finding] = site.report()["findings"]
    assert (finding["kind"], finding["cause"], finding["ranks"]) == ("mismatch", "dtype", [1])


def test_with_no_adapters_ranks_and_collectives_are_still_there(site):
    site.run(sys.executable, PROGRAMS / "groups.py", env={"GPUTRACE_RECORD": "-adapters"})
    assert site.query("SELECT rank, comm FROM collectives WHERE op = 'barrier' ORDER BY ALL") == [
        (rank, None) for rank in range(3)
    ]


def test_a_hang_shows_in_pending_and_its_collective_is_written_once(site):
    command = [sys.executable, PROGRAMS / "hang.py", site.folder / "rendezvous"]
    run = site.start(GPUTRACE, "run", "--store", site.store, "--", *command, env={"GPUTRACE_STALL": "1s"})
    eventually((site.store / "views.sql").exists)
    stalled = """
        SELECT DISTINCT p.rank, kind, name FROM pending p JOIN heartbeats USING (process, time_ns)
        WHERE stalled AND name != 'broadcast' ORDER BY ALL"""
    eventually(lambda: site.query(stalled) == [(0, "collective", "all_reduce"), (1, "user", "stuck")], seconds=120)
    finish(run, stdin="\n")

    assert site.query("SELECT rank, op, duration_ns IS NULL, flags FROM collectives ORDER BY ALL") == [
        (0, "all_reduce", True, 4),
        (0, "broadcast", False, 0),
        (1, "broadcast", False, 0),
    ]
    assert site.query("SELECT rank, attempt, state FROM processes ORDER BY ALL") == [(0, 0, "lost"), (1, 0, "lost")]


@pytest.mark.parametrize(("trusted", "attached"), [("0", "not attached"), ("1", "attached")])
def test_an_unknown_version_is_left_alone_and_reported(site, build, trusted, attached):
    torch_cpu = build("programs/future_torch.c", "-shared", "-fPIC", "-Wl,-soname,libtorch_cpu.so")
    load = f"import ctypes; ctypes.CDLL({str(torch_cpu)!r}).import_torch()"
    result = site.run(sys.executable, "-c", load, env={"GPUTRACE_TRUST_PYTORCH": trusted})
    assert result.stdout == f"{attached}\n"
    gaps = site.query("SELECT source, reason, detail LIKE 'PyTorch 9.1.0 is not among%' FROM gaps")
    assert gaps == ([("pytorch", "unavailable", True)] if trusted == "0" else [])
