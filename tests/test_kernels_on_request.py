"""CUPTI is off until a setting or an order asks for kernels. All against the stand-ins."""

import json
import sys
import time

import pytest
from harness import GPUTRACE, ROOT, agent, eventually, finish
from toolchain import TESTS

COPY, FILL, DRIVER, RUNTIME, DEVICE, KERNEL, PEER_COPY, GRAPH = 1, 2, 4, 5, 8, 10, 22, 51
ALL_KINDS = {COPY, FILL, DRIVER, RUNTIME, DEVICE, KERNEL, PEER_COPY, GRAPH}
JOB = [sys.executable, TESTS / "cuda" / "asked_job.py"]


@pytest.fixture
def by_default(with_cupti):
    return {**with_cupti, "GPUTRACE_RECORD": None, "PYTHONPATH": ROOT / "python"}


def tell(rank, line=""):
    """Returns the kinds of record that CUPTI then has on."""
    print(line, file=rank.stdin, flush=True)
    return set(map(int, rank.stdout.readline().split()))


def start(site, variables):
    rank = site.start(*JOB, env=agent(site.serve().port, **variables))
    kinds = tell(rank, "before")
    eventually(lambda: site.query("FROM steps"))
    return rank, kinds


def order(site, record):
    site.gputrace("capture", site.store, f"--record={record}")


def test_by_default_there_is_all_but_kernels_and_the_user_is_told(site, by_default):
    result = finish(site.start(GPUTRACE, "run", "--store", site.store, "--", *JOB, env=by_default), stdin="gemm\n")
    assert result.stdout == "\n"
    assert "Kernels were not timed" in result.stderr
    assert "GPUTRACE_RECORD=+kernels" in site.gputrace("report", site.store).stdout
    assert site.report()["untimed"]["share"] == 1
    assert site.query("SELECT name, kernel, step FROM calls WHERE shape IS NOT NULL") == [("cuLaunchKernel", "gemm", 0)]
    assert site.query("SELECT name FROM devices") == [("Stand-in H100",)]
    assert site.query("FROM kernels") == site.query("FROM gaps") == []
    assert "cupti" not in json.loads(site.value("SELECT versions FROM processes"))
    assert "CUDA_INJECTION64_PATH" not in site.run("sh", "-c", "env").stdout


@pytest.mark.parametrize("record", [None, "+kernels"])
def test_orders_start_and_stop_it_and_untimed_steps_are_not_idle(site, by_default, record):
    rank, kinds = start(site, {**by_default, "GPUTRACE_RECORD": record})
    assert kinds == (ALL_KINDS if record else set())
    for name in ("first", "second"):
        order(site, "+kernels")
        eventually(lambda: tell(rank) == ALL_KINDS)
        tell(rank, name)
        eventually(lambda name=name: site.query(f"FROM kernels WHERE name = '{name}'"))
        order(site, "-kernels")
        eventually(lambda: not tell(rank))
        tell(rank, "between")
    finish(rank)
    timed = [("before", 0)] * bool(record) + [("first", 1), ("second", 3)]
    assert site.query("SELECT name, step FROM kernels WHERE flags = 0 ORDER BY start_ns") == timed
    launches = site.query("SELECT kernel FROM calls WHERE shape IS NOT NULL ORDER BY start_ns")
    assert [name for (name,) in launches] == ["before", "first", "between", "second", "between"]
    assert site.value("SELECT count(*) = count(DISTINCT correlation) FROM calls")
    assert site.query("SELECT DISTINCT source, reason FROM gaps") == [("capture", "paused")] * bool(record)
    report = site.report()
    assert 0 < report["untimed"]["share"] < 1
    [(between_ns, all_ns)] = site.query(
        "SELECT (SELECT max(start_ns) - min(start_ns) FROM steps WHERE step IN (2, 3)), max(start_ns) - min(start_ns)"
        " FROM kernels"
    )
    assert report["ranks"][0]["idle_ns"] == pytest.approx(all_ns - between_ns, abs=1e6)


def test_it_does_not_start_while_a_graph_is_captured_and_flushes_at_exit(site, by_default):
    rank, _ = start(site, by_default)
    tell(rank, "begin capture")
    order(site, "+kernels")
    time.sleep(0.5)
    assert tell(rank) == set()
    ended = time.monotonic()
    tell(rank, "end capture")
    eventually(lambda: tell(rank) == ALL_KINDS)
    assert time.monotonic() - ended >= 2, "another capture may follow"
    finish(rank, stdin="last\n")
    assert site.query("SELECT name FROM kernels") == [("last",)]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"STANDIN_MODE": "taken"}, "already subscribed"),
        ({"STANDIN_MODE": "no fills"}, "Enabling fills failed"),
        ({"GPUTRACE_CUPTI": "/nowhere.so"}, "Cannot load GPUTRACE_CUPTI"),
        ({"NV_SANITIZER_INJECTION_PORT_BASE": 49152}, "Compute Sanitizer"),
        ({"CUDA_INJECTION64_PATH": "/other.so", "STANDIN_INJECTS": None}, "names another tool"),
        ({"GPUTRACE_RECORD": "-kernels"}, "kernels"),
    ],
)
def test_an_order_that_cannot_be_obeyed_is_a_gap(site, by_default, variables, cause):
    rank, _ = start(site, {**by_default, **variables})
    assert site.query("FROM gaps") == []
    order(site, "+kernels")
    eventually(lambda: site.query("FROM gaps"))
    assert (KERNEL in tell(rank, "after")) == ("fills" in cause)
    finish(rank)
    assert cause in site.value("SELECT detail FROM gaps WHERE reason = 'unavailable'")
    assert site.value("SELECT count(*) FROM calls WHERE shape IS NOT NULL") == 2
