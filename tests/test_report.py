"""`report`, `diff` and `clocks`, on imported jobs whose answers are known by construction."""

import csv
import json
import pickle

import pytest
from harness import faults
from traces import EPOCH_US, all_reduce, data_parallel, dump, event, kernel, save, trace

WORLD = {"0": [0, 1, 2, 3]}


def even(rank, step):
    return 10_000 + (rank * 7 + step * 13) % 5 * 20


def slowed(rank, step):
    return even(rank, step) + (5000 if rank == 1 and step >= 20 else 0)


def test_device_time_is_split_exactly_and_for_each_device(site):
    events = [kernel("gemm", EPOCH_US, 100), kernel("cross_device_reduce_1stage", EPOCH_US + 50, 100, 20)]
    events += [
        event("gpu_memcpy", "Memcpy DtoH", EPOCH_US + 140, 30, 9, device=0),
        kernel("gemm", EPOCH_US + 190, 10, device=1),
    ]
    site.load(save(site.folder / "t.json", trace(events)))
    report = site.report()
    [rank] = report["ranks"]
    fields = ["span_ns", "compute_ns", "exposed_communication_ns", "exposed_copy_ns", "idle_ns", "overlap"]
    assert [rank[field] for field in fields] == [200_000, 110_000, 50_000, 20_000, 20_000, 0.5]
    assert [(device["device"], device["span_ns"], device["overlap"]) for device in rank["devices"]] == [
        (0, 170_000, 0.5),
        (1, 10_000, None),
    ]
    assert [(kernel["name"], kernel["count"]) for kernel in report["kernels"]] == [
        ("gemm", 2),
        ("cross_device_reduce_1stage", 1),
    ]
    assert (report["slowdown"], report["findings"]) == (None, [])


def test_bus_bandwidth_is_as_nccl_tests_reckons_it(site):
    for rank in range(8):
        wait = 1000 * rank
        operation = all_reduce(EPOCH_US - wait, 61_974 + wait, range(8), **{"In msg nelems": 17_179_869_184 // 4})
        save(site.folder / "job" / f"{rank}.json", trace([operation], rank))
    site.load("job")
    [group] = site.report()["collectives"]
    assert group["bus_bandwidth"] == pytest.approx(485.119, abs=0.001)
    assert (group["transfer_ns"], group["wait_ns"], group["last_rank"]) == (61_974_000, 3_500_000, 0)


def test_a_straggler_has_its_node_onset_and_cost_and_skew_changes_nothing(site):
    site.load(data_parallel(site.folder / "job", slowed, steps=50, skew_us=lambda rank: 3_000_000 * (rank == 2)))
    report = site.report()
    [finding] = report["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"], finding["nodes"]) == (
        "straggler",
        [1],
        "compute",
        ["gpu01"],
    )
    assert "since step 20" in report["verdict"]
    assert finding["lost_ns"] == pytest.approx(30 * 5e6, rel=0.03)
    assert [change["step"] for change in report["steps"]["changes"]] == [20]
    assert site.query(finding["query"])[0][0] == 1

    assert faults(site.report("--steps", "0-19")) == {}
    for choice in (["--steps", "20-"], ["--since", finding["since_ns"]], ["--since", "3.4s"]):
        late = site.report(*choice)
        assert faults(late) == {"straggler": [1]}
        assert late["slowdown"] == pytest.approx(16 / 12.25, rel=0.02)

    (site.folder / "clocks.csv").write_text(site.gputrace("clocks", site.store).stdout)
    with (site.folder / "clocks.csv").open() as file:
        assert [int(row["offset_ns"]) for row in csv.DictReader(file)] == [0, 0, 3 * 10**9, 0]
    aligned = f"FROM collectives JOIN '{site.folder}/clocks.csv' USING (process)"
    assert site.value(f"SELECT count(DISTINCT start_ns + duration_ns - offset_ns) {aligned}") == 50


def test_steps_that_nobody_marked_are_found(site):
    site.load(data_parallel(site.folder / "job", lambda rank, step: slowed(rank, 99), marked=False))
    report = site.report()
    assert (report["steps"]["source"], faults(report)) == ("inferred", {"straggler": [1]})
    assert report["steps"]["median_ns"] == pytest.approx(16e6, rel=0.02)


def test_more_work_is_no_bad_machine(site):
    def larger_grid(rank, step, events):
        events[-2]["args"]["grid"] = [96 if rank == 1 else 64, 1, 1]

    site.load(data_parallel(site.folder / "job", lambda rank, step: slowed(rank, 99), change=larger_grid))
    [finding] = site.report()["findings"]
    assert (finding["kind"], finding["ranks"], finding["evidence"]["heaviest_ranks"]) == ("imbalance", [], [1])


@pytest.mark.parametrize("numbered", [True, False])
def test_lost_records_accuse_nobody(site, numbered):
    def lose(rank, step, events):
        if not numbered:
            del events[-1]["args"]["Seq"]
        if rank == 3 and step % 2:
            events.pop()

    site.load(data_parallel(site.folder / "job", lambda rank, step: slowed(rank, 99), steps=40, change=lose))
    report = site.report()
    assert faults(report) == {"straggler": [1]}
    assert report["findings"][-1]["kind"] == ("incomplete" if numbered else "straggler")


def load_dumps(site, dumps):
    (site.folder / "dumps").mkdir()
    for rank, one in enumerate(dumps):
        if one:
            (site.folder / "dumps" / f"trace_{rank}").write_bytes(pickle.dumps(one))
    site.load("dumps")
    return site.report()


def reduces(seq, finished, group="0", **fields):
    return (group, seq, "nccl:all_reduce", finished, fields)


PAIRS = {"a": [0, 1], "b": [1, 2], "c": [2, 3]}
BOTH = {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}
WAITS = dump(WORLD, reduces(1, True), reduces(2, False))
DONE = dump(WORLD, reduces(1, True), reduces(2, True))
STARTED = dump(WORLD, reduces(1, True), reduces(2, False, state="started"))
TIMED_OUT = dump(WORLD, reduces(1, True), reduces(2, False, retired=True))
HISTORY = [reduces(seq, True, "a") for seq in range(1, 5)]
SEND, RECEIVE = ("a", 0, "nccl:send 0->1"), ("a", 0, "nccl:recv 1<-0")
BATCH = [
    ("0", 1, "nccl:send 0->1", False),
    ("0", 1, "nccl:recv 0<-1", False),
    ("0", 1, "nccl:coalesced", True, {"is_p2p": True}),
]


@pytest.mark.parametrize(
    ("dumps", "kind", "cause", "ranks"),
    [
        ([WAITS, WAITS, dump(WORLD, reduces(1, True)), WAITS], "hang", "never_arrived", [2]),
        ([WAITS, WAITS, WAITS, None], "hang", "no_data", [3]),
        ([WAITS, None, None, None], "hang", "no_data", []),
        ([DONE, WAITS, DONE, DONE], "hang", "device", [1]),
        ([WAITS] * 4, "hang", "inside", []),
        ([STARTED, STARTED, WAITS, STARTED], "hang", "device", [2]),
        ([TIMED_OUT, TIMED_OUT, dump(WORLD, reduces(1, True)), TIMED_OUT], "hang", "never_arrived", [2]),
        ([dump(PAIRS, (*SEND, False)), dump(PAIRS, (*RECEIVE, True))], "hang", "device", [0]),
        (
            [dump(PAIRS, (*SEND, False)), dump(PAIRS, (*RECEIVE, False, {"input_sizes": [[9]]}))],
            "mismatch",
            "size",
            [0, 1],
        ),
        (
            [dump(BOTH, *[reduces(1, False, group) for group in groups]) for groups in ["a", "ab", "ab", "ab"]],
            "hang",
            "never_arrived",
            [0],
        ),
        (
            [dump(PAIRS, *HISTORY, ("a", 5, name, False)) for name in ["nccl:all_reduce", "nccl:broadcast"]],
            "mismatch",
            "operation",
            [1],
        ),
        ([dump(PAIRS, reduces(1, False, group)) for group in "abc"] + [dump(PAIRS)], "hang", "never_arrived", [3]),
        ([dump(BOTH, reduces(1, False, group)) for group in "aaba"], "hang", "deadlock", [2]),
        (
            [dump(WORLD, ("0", 0, "hccl:recv 0<-1", False)), dump(WORLD, ("0", 1, "x:new", True))],
            "hang",
            "never_arrived",
            [1],
        ),
        ([WAITS, dump(WORLD, ("0", 2, "nccl:broadcast", False)), WAITS, WAITS], "mismatch", "operation", [1]),
        ([WAITS, WAITS, WAITS, dump(WORLD, reduces(2, False, input_sizes=[[9]]))], "mismatch", "size", [3]),
        ([dump(WORLD, reduces(2, False, input_dtypes=["Half"])), WAITS, WAITS, WAITS], "mismatch", "dtype", [0]),
    ],
)
def test_the_root_of_the_waits_is_named_and_nobody_else(site, dumps, kind, cause, ranks):
    findings = [finding for finding in load_dumps(site, dumps)["findings"] if finding["kind"] != "incomplete"]
    assert [(finding["kind"], finding["cause"], finding["ranks"]) for finding in findings] == [(kind, cause, ranks)]


def test_finished_batches_and_uneven_all_to_all_are_no_fault(site):
    dumps = [
        dump(WORLD, *BATCH[: 3 * (rank == 0)], ("0", 2, "nccl:all_to_all", True, {"input_sizes": [[9 + rank]]}))
        for rank in range(4)
    ]
    assert load_dumps(site, dumps)["findings"] == []


def test_dumps_taken_moments_apart_show_no_hang(site):
    dumps = [dump(WORLD, *[reduces(seq, seq < last) for seq in range(1, last + 1)]) for last in (5, 10, 15, 20)]
    assert load_dumps(site, dumps)["findings"] == []


def test_a_cut_dump_does_not_make_its_rank_absent(site):
    (site.folder / "dumps").mkdir()
    for rank in range(4):
        text = json.dumps(WAITS)
        (site.folder / "dumps" / f"trace_{rank}").write_text(text[:-40] if rank == 1 else text)
    site.load("dumps")
    assert not any(finding["ranks"] for finding in site.report()["findings"])


def test_a_slow_device_is_found_though_its_grids_change_with_every_step(site):
    def blocks(rank, step):
        return 900 + (rank * 53 + step * 97) % 200

    def set_grid(rank, step, events):
        events[-2]["args"]["grid"] = [blocks(rank, step), 1, 1]

    site.load(
        data_parallel(
            site.folder / "job", lambda rank, step: blocks(rank, step) * (15 if rank == 1 else 10), change=set_grid
        )
    )
    assert faults(site.report()) == {"straggler": [1]}


def test_many_ranks_fit_a_screen_and_their_text_stays_text(site):
    def rename(rank, step, events):
        events[-2]["name"] = "gemm\x1b[2J\u202e"
        events[-1]["args"]["Process Group Name"] = "it's\n'); DROP"
        events[-1]["args"]["dtype"] = "Half" if (rank, step) == (77, 3) else "Float"

    site.load(
        data_parallel(site.folder / "job", lambda rank, step: even(rank, step) + 13 * rank, 300, 5, change=rename)
    )
    text = site.gputrace("report", site.store).stdout
    assert len(text.splitlines()) < 40
    assert not set(text) & {"\x1b", "\u202e"}
    report = json.loads(site.gputrace("report", site.store, "--json").stdout)
    assert len(site.query(report["findings"][0]["query"])) == 300
    assert report["findings"][0]["ranks"] == [77]


def test_the_newest_job_is_the_default_and_wrong_choices_say_what_there_is(site):
    site.load(data_parallel(site.folder / "older", even))
    site.load(data_parallel(site.folder / "newer", even))
    assert site.report()["job"] == "newer"
    for arguments, status, cause in [
        (["--job", "x"], 1, "has no job x; it has newer, older"),
        (["--attempt", 4], 1, "has no attempt 4; its last is 0"),
        (["--steps", "50-60"], 1, "has only steps 0-19"),
        (["--steps", "9-3"], 2, "expected steps such as"),
        (["--since", "soon"], 2, "expected a length such as"),
        (["--since", "2200-01-01"], 1, "job newer was last heard from"),
        (["--since", "1ms", "--steps", "2-5"], 1, "those steps of job newer all began before that time"),
        (["--fail-on", "hnag"], 2, "possible values"),
    ]:
        assert cause in site.gputrace("report", site.store, *arguments, status=status).stderr
    assert "not a gputrace store" in site.gputrace("report", "older", status=1).stderr


def test_diff_of_jobs_ranks_and_steps(site):
    def replace(rank, step, events):
        events.append(kernel("new" if step >= 20 else "old", events[-1]["ts"], 400, 9))

    site.load(data_parallel(site.folder / "monday", even))
    site.load(data_parallel(site.folder / "tuesday", slowed, steps=40, change=replace))

    def changes(*sides):
        assert site.gputrace("diff", site.store, *sides).stdout.startswith("before: job")
        found = json.loads(site.gputrace("diff", site.store, *sides, "--json").stdout)["changes"]
        return {
            one["name"]: (one["change"], round(one["after_ns"] - one["before_ns"], -5))
            for one in found
            if one["kind"] == "kernel" and "nccl" not in one["name"]
        }

    assert changes("rank=0,steps=20-", "rank=1,steps=20-") == {"gemm": ("slower", 5e6)}
    assert changes("rank=1,steps=0-19", "rank=1,steps=20-39") == {
        "gemm": ("slower", 5e6),
        "new": ("appeared", 4e5),
        "old": ("went", -4e5),
    }
    assert changes("tuesday,rank=1", "monday") == {
        "gemm": ("faster", -2.5e6),
        "new": ("went", -2e5),
        "old": ("went", -2e5),
    }
    assert (
        "Nothing that was compared changed" in site.gputrace("diff", "--store", site.store, "monday", "monday").stdout
    )
    for side, cause in [
        ("rank=9", "has no rank 9; it has ranks 0-3"),
        ("node=1", "expected job=J"),
        ("steps=90-", "no marked step"),
    ]:
        assert cause in site.gputrace("diff", site.store, "monday", side, status=1).stderr


def test_a_rank_that_the_scheduler_slights_for_a_while_is_no_straggler(site):
    def on_cores(rank, step, events):
        events[-2:] = [event("user_annotation", "gloo:all_reduce", events[-1]["ts"], events[-1]["dur"])]

    for job, delay_us, expected in [("slighted", 7000, {}), ("slow", 30_000, {"straggler": [0]})]:

        def own_us(rank, step, delay_us=delay_us):
            return even(rank, step) + delay_us * (rank == 0 and 60 <= step < 85)

        site.load(data_parallel(site.folder / job, own_us, steps=100, change=on_cores))
        assert faults(site.report()) == expected
