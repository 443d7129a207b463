"""Tensors' memory and operators, on real PyTorch. A device's allocator is a stand-in that reports to the real c10."""

import collections
import json
import sys
from pathlib import Path

import pytest
import torch
from harness import PROGRAMS, faults, finish, lines_with

JOB = PROGRAMS / "memory.py"
MIB = 1 << 20
WEIGHTS = 4 * (64 * 256 + 256 + 256 * 8 + 8)


def play(site, scene, record="+host_memory", python=sys.executable, status=0, **env):
    return site.run(python, JOB, scene, env={"GPUTRACE_RECORD": record, "GPUTRACE_RANK": 0, **env}, status=status)


def place(comment, function, which=0):
    return f"memory.py:{lines_with('memory.py', f'# {comment}')[which]} in {function}"


@pytest.mark.parametrize(("record", "detail"), [("+host_memory", "summary"), ("+host_memory,+stacks", "full")])
def test_a_list_that_keeps_a_tensor_a_step_is_a_leak_with_its_line(site, pytorch, record, detail):
    play(site, "leak", record, pytorch, GPUTRACE_DETAIL=detail)
    report = site.report()
    assert faults(report) == {"leak": [0]}
    evidence = report["findings"][0]["evidence"]
    assert (evidence["bytes_per_step"], evidence["place"]) == (MIB, place("kept", "<module>", -1))
    [heap] = report["memory"]
    assert evidence["steps_left"] == pytest.approx(heap["total_bytes"] / MIB, abs=100)
    assert f"keeps 1.0 MiB more host memory each step, allocated at {evidence['place']}" in report["verdict"]
    site.gputrace("report", site.store, "--fail-on", "leak", status=3)


@pytest.mark.parametrize("scene", ["cache", "recovers"])
def test_a_cache_that_levels_off_and_a_refusal_that_is_got_over_are_no_faults(site, scene):
    play(site, scene)
    report = site.report()
    assert report["findings"] == []
    assert report["memory"][0]["refusals"] == (scene == "recovers")


def test_a_healthy_job_has_no_leak_and_each_block_its_owner(site, pytorch):
    play(site, "healthy", "+host_memory,+stacks", pytorch)
    report = site.report("--memory")
    assert report["findings"] == []
    assert dict(site.query("SELECT owner, sum(bytes) FROM snapshots WHERE reason = 'request' GROUP BY ALL")) == {
        "weights/model": WEIGHTS,
        "gradients": WEIGHTS,
        "optimizer_state": 2 * WEIGHTS + 4 * 4,
        "table": 20000,
        "activations/forward N": 30 * 4,
    }
    by_events = "SELECT sum(bytes * CASE action WHEN 'alloc' THEN 1 WHEN 'free' THEN -1 END) FROM memory"
    assert site.value(by_events) == site.value("SELECT any_value(allocated_bytes) FROM snapshots WHERE reason = 'exit'")

    # Step 20 has the large batch.
    [heap] = report["memory"]
    assert (heap["peak_step"], heap["peak_bytes"]) == (20, site.value("SELECT max(allocated_bytes) FROM memory"))
    assert sum(share["bytes"] for share in heap["at_peak"]) == heap["peak_bytes"]
    assert {share["owner"] for share in heap["at_peak"][:2]} == {"gradients", "activations/forward N"}
    comparison = heap["detail"]["comparison"]
    assert (comparison["steps"], comparison["peak_bytes"][1]) == ([19, 20], heap["peak_bytes"])
    assert {"owner": "forward N", "allocated_bytes": [32 * 256, 4096 * 256]}.items() <= next(
        change for change in comparison["changes"] if change["owner"] == "forward N"
    ).items()
    assert site.report("--memory=0", "--compare", "5,6")["memory"][0]["detail"]["comparison"]["changes"] == []
    for wrong, cause in [(["--memory=7"], "has no rank 7"), (["--memory", "--compare", "5,99"], "step 99 has no rows")]:
        assert cause in site.gputrace("report", site.store, *wrong, status=1).stderr


@pytest.mark.parametrize(("scene", "status"), [("fails", 1), ("killed", -9)])
def test_a_failed_allocation_leaves_a_snapshot_though_the_process_dies(site, pytorch, scene, status):
    play(site, scene, python=pytorch, status=status)
    snapshot = "SELECT DISTINCT failed_bytes, free_bytes BETWEEN 1 AND total_bytes FROM snapshots WHERE reason = 'oom'"
    assert site.query(snapshot) == [(1 << 60, True)]
    [finding] = site.report()["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("oom", [0], "too_large")
    assert finding["evidence"]["place"] == place("refused", "too_much")
    assert finding["evidence"]["held"][0]["owner"] == "optimizer_state"


def test_a_caching_allocator_within_the_drivers_segment(site, driver, build):
    libraries = Path(torch.__file__).parent / "lib"
    allocator = build("programs/caching.c", "-shared", "-fPIC", libraries / "libc10.so")
    site.run(sys.executable, JOB, "on_a_device", allocator, env={**driver, "GPUTRACE_RANK": 0}, status=1)
    report = site.report("--memory")
    oom, leak = (finding for finding in report["findings"] if finding["kind"] != "incomplete")
    assert (oom["cause"], oom["evidence"]["free_bytes"], oom["evidence"]["total_bytes"]) == (
        "fragmentation",
        5 * MIB,
        80 << 30,
    )
    assert (leak["cause"], leak["evidence"]["place"]) == ("device", place("kept", "on_a_device"))
    assert (leak["evidence"]["bytes_per_step"], leak["evidence"]["steps_left"]) == (MIB, 80 * 1024 - 12)
    segment, cache = report["memory"]
    assert (segment["allocator"], segment["holds_cache"], segment["peak_bytes"]) == ("cuda", True, 100 * MIB)
    assert (cache["peak_bytes"], cache["reserved_bytes"], cache["fragmentation"]) == (12 * MIB, 100 * MIB, 0.88)
    assert cache["detail"]["segments"] == {"count": 1, "stranded_bytes": 88 * MIB, "largest_hole_bytes": 11 * MIB}


def test_blocks_that_are_held_for_nothing(site):
    play(site, "wasteful", "+host_memory,+shapes,+stacks")
    waste = site.report("--memory")["memory"][0]["detail"]["waste"]
    assert {(found["kind"], found["place"], found["bytes"]) for found in waste if "wasteful" in found["place"]} == {
        ("early_allocation", place("early", "wasteful"), 4000),
        ("late_free", place("late", "wasteful"), 8000),
        ("idle", place("idle", "wasteful"), 12000),
    }


@pytest.mark.parametrize("record", ["+ops", "+shapes,+stacks"])
def test_operators_and_bytes_are_the_profilers_and_losses_are_unchanged(site, pytorch, record):
    def profiled():
        events = json.loads((site.folder / "profile.json").read_text())["traceEvents"]
        ops = sorted((event for event in events if event.get("cat") == "cpu_op"), key=lambda event: event["ts"])
        memory = [event["args"] for event in events if event["name"] == "[memory]"]
        return [(op["name"], op["args"].get("Input Dims")) for op in ops], [
            (args["Bytes"], args["Total Allocated"]) for args in memory
        ]

    untraced = finish(site.start(pytorch, JOB, "against_the_profiler")).stdout, profiled()
    assert (play(site, "against_the_profiler", f"+host_memory,{record}", pytorch).stdout, profiled()) == untraced
    (ops, memory), [(start, end)] = (
        profiled(),
        site.query("SELECT start_ns, start_ns + duration_ns FROM ranges WHERE name = 'profiled'"),
    )
    own = site.query(
        f"SELECT name, attrs FROM ranges WHERE kind = 'op' AND start_ns BETWEEN {start} AND {end} ORDER BY start_ns"
    )
    assert collections.Counter(name for name, _ in own) == collections.Counter(name for name, _ in ops)
    assert len(own) > 500
    allocated = site.value(
        f"SELECT sum(bytes) FROM memory WHERE action = 'alloc' AND time_ns BETWEEN {start} AND {end}"
    )
    assert allocated == sum(size for size, _ in memory if size > 0)
    if "shapes" in record:
        shapes = [(name, json.loads(attrs)["shapes"]) for name, attrs in own if name.startswith("aten::")]
        assert sorted(shapes, key=repr) == sorted((op for op in ops if op[0].startswith("aten::")), key=repr)
    assert site.query("SELECT * FROM gaps") == []
