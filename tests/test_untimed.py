"""Answers about jobs whose kernels were timed in few steps, or in none."""

import json
import sys

import pytest
from harness import agent, eventually, faults, finish
from toolchain import TESTS
from traces import data_parallel, event, forget_kernels
from watching import serve


def timed_in(steps, with_collectives=False):
    """Other steps lose their compute kernel, and on request their all-reduce too."""

    def change(rank, step, events):
        if step not in steps:
            del events[-2 : None if with_collectives else -1]

    return change


def test_a_slow_device_is_not_blamed_on_loading_that_all_ranks_do_beside_their_devices(site):
    def load_data(rank, step, events):
        events.append(event("user_annotation", "enumerate(DataLoader)#next", events[-2]["ts"] + 10_000, 4000))

    site.load(data_parallel(site.folder / "job", lambda rank, step: 15_000 if rank == 1 else 10_000, change=load_data))
    forget_kernels(site.store)
    report = site.report()
    assert {rank["data_ns"] for rank in report["ranks"]} == {4_000_000}
    assert (faults(report), report["findings"][0]["cause"]) == ({"straggler": [1]}, "unknown")


def test_a_few_timed_steps_do_not_hide_the_inferred_rest(site):
    change = timed_in(range(30, 37))
    site.load(data_parallel(site.folder / "job", lambda rank, step: 10_000, steps=40, marked=False, change=change))
    assert site.report()["steps"]["count"] == 39


def test_diff_takes_kernels_from_the_steps_that_timed_them(site):
    for job, compute_us, steps, timed in [("short", 9000, 10, range(2, 8)), ("long", 12_000, 40, range(20, 25))]:
        change = timed_in(timed, with_collectives=True)
        site.load(data_parallel(site.folder / job, lambda *_, us=compute_us: us, steps=steps, change=change))

    def kernels(*sides):
        found = json.loads(site.gputrace("diff", site.store, *sides, "--json").stdout)
        changes = [one for one in found["changes"] if one["kind"] == "kernel"]
        return found["after"]["untimed"], [(one["name"], one["before_ns"], one["after_ns"]) for one in changes]

    assert kernels("short", "long") == (False, [("gemm", 9e6, 12e6)])
    assert kernels("short", "long,steps=0-10") == (True, [])
    assert "on one side only" in site.gputrace("diff", site.store, "short", "long,steps=0-10").stdout


def test_diff_of_a_summarised_job_is_not_thinned_by_its_windows_of_detail(site, script):
    site.run(script, "steps", 20, "sleep", 6000, "steps", 20, job="summary", env={"GPUTRACE_DETAIL": "summary"})
    assert 0 < site.value("SELECT count(*) FROM ranges WHERE job = 'summary' AND name = 'work'") < 40
    site.run(script, "range", "x", job="other")
    found = json.loads(site.gputrace("diff", site.store, "other", "summary", "--json").stdout)["changes"]
    assert [one["after_count"] for one in found if one["name"] == "work"] == [40]


@pytest.mark.parametrize(("record", "uses", "devices"), [("", True, 1), ("", False, 0), ("-metrics", True, 1)])
def test_only_the_device_in_use_is_suspected(site, driver, record, uses, devices):
    use = "device.make('cuMemAlloc_v2', 1)" if uses else "pass"
    program = f"import device, sys, time; device.call('cuInit', 0); {use}; time.sleep(2.5); sys.exit(3)"
    variables = {**driver, "STANDIN_UUIDS": "321", "GPUTRACE_RECORD": record, "PYTHONPATH": TESTS / "cuda"}
    finish(site.start(sys.executable, "-c", program, env=agent(serve(site).port, **variables)), status=3)
    own = [site.value("SELECT uuid FROM devices WHERE device = 0")] * devices
    assert [(one["kind"], one["device_uuids"]) for one in site.report()["findings"]] == [("crash", own)]
    [(noted,), *_] = eventually(lambda: site.query("SELECT device_uuids FROM findings WHERE kind = 'crash'"))
    assert json.loads(noted) == own
