"""Real PyTorch jobs on Gloo, each with one fault put in, and healthy ones."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from harness import GPUTRACE, PROGRAMS, agent, eventually, faults, finish, lines_with, stop
from toolchain import TESTS

RANKS = 4
TORCHRUN = [Path(sys.executable).parent / "torchrun", "--standalone", "--local-addr", "127.0.0.1"]
LAUNCHED = [*TORCHRUN, "--nproc-per-node", RANKS, PROGRAMS / "faults.py"]
JOB = [sys.executable, PROGRAMS / "faults.py"]
FOREVER = 10**6


@pytest.fixture(params=["full", "summary"])
def in_each_mode(request, site):
    site.environment["GPUTRACE_DETAIL"] = request.param


@contextlib.contextmanager
def running(site, fault, job=JOB, **env):
    """The job, once its fault is in effect. torchrun's workers leave its process group, so they are ended by pid."""
    run = site.start(GPUTRACE, "run", "--store", site.store, "--", *job, fault, FOREVER, env=env)
    assert run.stdout.readline() == "ready\n", run.communicate()
    ranks = "SELECT pid FROM processes WHERE rank IS NOT NULL ORDER BY rank"
    eventually(lambda: len(site.query(ranks)) == RANKS)
    run.pids = [pid for (pid,) in site.query(ranks)]
    try:
        yield run
    finally:
        for pid in run.pids if run.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def first_faults(site):
    def look():
        return faults(json.loads(site.gputrace("report", site.store, "--json").stdout))

    return eventually(look, seconds=90)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("slow", "host"),
        ("slow_data", "data"),
        ("slow_gc", "gc"),
        *[pytest.param(fault, "host", marks=pytest.mark.thorough) for fault in ("slow_batch_norm", "slow_save")],
    ],
)
@pytest.mark.usefixtures("in_each_mode")
def test_a_slow_rank_is_named_with_its_cause(site, fault, cause):
    result = site.run(*JOB, fault, 30)
    report = site.report()
    assert faults(report) == {"straggler": [2]}
    finding = report["findings"][0]
    assert (finding["cause"], finding["nodes"]) == (cause, [os.uname().nodename])
    assert finding["evidence"]["host_cause"] == ("checkpoint" if fault == "slow_save" else None)
    assert report["slowdown"] > 1.2
    assert result.stderr.splitlines()[-1].startswith(f"gputrace: verdict: {report['verdict']}")
    assert site.query(finding["query"])[0][0] == 2
    site.gputrace("report", site.store, "--fail-on", "hang,straggler", status=3)
    site.gputrace("report", site.store, "--fail-on", "hang")


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [("sleeps", "hang", "never_arrived"), ("SIGSTOP", "hang", "silent"), ("other_collective", "mismatch", "operation")],
)
@pytest.mark.usefixtures("in_each_mode")
def test_a_hung_job_is_diagnosed_while_it_hangs_and_after_it_is_killed(site, fault, kind, cause):
    with running(site, fault, GPUTRACE_STALL="3s") as run:
        assert first_faults(site) == {kind: [2]}
        for pid in run.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        finish(run, status=1)
    report = site.report()
    assert (report["state"], faults(report), report["findings"][0]["cause"]) == ("ended", {kind: [2]}, cause)
    assert ("save checkpoint" in report["verdict"]) == (fault == "sleeps")
    if fault == "sleeps":
        [holds_the_gil], [waits] = (lines_with("faults.py", call) for call in ("PyDLL", "backward"))
        groups = [(group["ranks"], group["place"]) for group in report["findings"][0]["evidence"]["stacks"]]
        assert groups == [("2", f"faults.py:{holds_the_gil} in <module>"), ("0,1,3", f"faults.py:{waits} in <module>")]
        assert f"Rank 2 is at faults.py:{holds_the_gil}" in report["verdict"]


def test_a_rank_that_spins_in_c_with_the_gil_is_named_with_its_line(site):
    with running(site, "spins", GPUTRACE_STALL="2s"):
        assert first_faults(site) == {"hang": [2]}
        [line] = lines_with("faults.py", "sum(range")
        eventually(lambda: f"Rank 2 is at faults.py:{line} in <module>" in site.report()["verdict"])


@pytest.mark.usefixtures("in_each_mode")
def test_a_rank_that_runs_out_of_memory_is_an_oom_and_no_crash(site):
    site.run(*JOB, "too_much", FOREVER, status=1)
    report, [line] = site.report(), lines_with("faults.py", "1 << 58")
    assert faults(report) == {"oom": [2]}
    assert f"in step 6, asking for 1.0 EiB at faults.py:{line} in <module>" in report["verdict"]


@pytest.mark.usefixtures("in_each_mode")
def test_ranks_that_time_out_are_not_blamed_for_dying_first(site):
    # Long enough for all ranks to start, since it holds for that too.
    with running(site, "sleeps", TIMEOUT="12") as run:
        finish(run, status=1)
    assert faults(site.report()) == {"hang": [2]}


@pytest.mark.parametrize(
    ("job", "fault", "how"),
    [
        (LAUNCHED, "SIGKILL", "killed by SIGKILL"),
        pytest.param(JOB, "SIGSEGV", "killed by SIGSEGV", marks=pytest.mark.thorough),
        (JOB, "raises", "exited with status 1"),
    ],
)
@pytest.mark.usefixtures("in_each_mode")
def test_the_rank_that_died_first_is_named(site, job, fault, how):
    site.run(*job, fault, FOREVER, status=1)
    report = site.report()
    assert faults(report) == {"crash": [2]}
    assert how in report["verdict"]


@pytest.mark.usefixtures("in_each_mode")
def test_a_killed_rank_is_named_though_nobody_saw_how_it_died(site):
    server = site.serve()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": site.reserve_port(), "WORLD_SIZE": RANKS}
    command = [sys.executable, PROGRAMS / "faults.py", "SIGKILL", FOREVER]
    ranks = [site.start(*command, env=agent(server.port, rank, RANK=rank, **meeting)) for rank in range(RANKS)]
    for rank in ranks:
        rank.communicate(timeout=240)
    stop(server)
    site.recover()
    assert faults(site.report()) == {"crash": [2]}


@pytest.mark.usefixtures("in_each_mode")
def test_a_healthy_job_on_a_busy_machine_and_its_clean_sigterm_accuse_no_one(site):
    with running(site, "none", LAUNCHED) as run:
        for _ in range(os.cpu_count()):
            site.start("sh", "-c", "while :; do :; done")
        eventually(lambda: site.value("SELECT count(*) FROM steps") > 200 * RANKS, seconds=120)
        assert faults(site.report()) == {}
        run.terminate()
        finish(run, status=1)
    report = site.report()
    assert (report["state"], faults(report)) == ("ended", {})
    assert report["verdict"].startswith("No fault was found in 4 ranks")


@pytest.mark.parametrize("is_first_event", [True, False])
def test_a_quiet_time_before_a_wait_does_not_make_it_a_stall(site, script, is_first_event):
    first = [script, "sleep", 4000, "push", "waiting", "pause", 0]
    later = [sys.executable, TESTS / "cuda" / "nccl_job.py", "late_wait"]
    site.start(*(first if is_first_event else later), env=agent(site.serve().port, 0, GPUTRACE_STALL="4s"))
    waited = "SELECT min(time_ns - start_ns) FROM pending JOIN heartbeats USING (process, time_ns) WHERE stalled"
    eventually(lambda: site.value(waited), 60)
    # The agent may wake up to 1 s before its first event begins.
    assert site.value(waited) > 2.9e9


def test_an_idle_process_is_no_hang(site, script):
    server = site.serve()
    for rank in range(2):
        site.start(
            script, "range", "work", "push", "serving", "pause", 0, env=agent(server.port, rank, GPUTRACE_STALL="1s")
        )
    eventually(lambda: site.value("SELECT count(DISTINCT rank) FROM heartbeats WHERE stalled") == 2)
    assert [(finding["kind"], finding["ranks"]) for finding in site.report()["findings"]] == [("idle", [])]
