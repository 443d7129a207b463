"""Real traces with known answers: as they are, with ranks renumbered and clocks shifted, and with a worker slowed."""

import gzip
import json
import pickle
import random
import re
from collections import defaultdict

import pytest
from harness import ROOT, faults
from traces import forget_kernels

pytestmark = pytest.mark.shared

TRACES = ROOT.parent / "shared" / "traces"
# With no ../shared there is one case, which fails if this stage is asked for.
EXPECTED = json.loads((TRACES / "expected.json").read_text()) if TRACES.exists() else {"absent": {}}
SEVERAL_RANKS = [
    "stragglers/slow-worker",
    "stragglers/long-last-stage",
    "stragglers/uneven-sequences",
    "awkward/lost-records",
    "awkward/skewed-clock",
    "awkward/healthy-with-skewed-clock",
]


def check_findings(report, expected, renumbered=lambda rank: rank):
    found = defaultdict(list)
    for finding in report["findings"]:
        found[finding["kind"]] += finding["ranks"]
    for kind, culprits in expected.get("found", {}).items():
        assert kind in found, report["verdict"]
        assert culprits is None or sorted(found[kind]) == sorted(map(renumbered, culprits)), report["verdict"]
    assert not set(expected.get("absent", [])) & set(found), report["verdict"]
    assert set(faults(report)) <= set(expected.get("found", {})), "nothing else is wrong with these jobs"
    if "slowdown" in expected:
        assert report["slowdown"] == pytest.approx(expected["slowdown"], rel=0.1)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_known_answers(site, name):
    expected = EXPECTED[name]
    result = site.load(TRACES / name)
    report = site.report()
    for table in {"kernels", "copies", "calls"} & set(expected):
        assert site.value(f"SELECT count(*) FROM {table}") == expected[table]
    if "kernel_ns" in expected:
        assert site.value("SELECT coalesce(sum(duration_ns), 0) FROM kernels") == expected["kernel_ns"]
        summed = "SELECT coalesce(sum(total_ns), 0) FROM summaries WHERE kind = 'kernel'"
        assert site.value(summed) == expected["kernel_ns"]
    communication = site.value("SELECT count(*) FROM kernels WHERE category = 'communication'")
    assert communication >= expected.get("communication_kernels_at_least", 0)
    ranks = {"only" if rank["rank"] is None else f"rank{rank['rank']}": rank for rank in report["ranks"]}
    if "ranks" in expected:
        assert [rank["rank"] for rank in report["ranks"]] == expected["ranks"]
    for key in (key for key in expected if re.fullmatch(r"only|rank\d+", key)):
        for field, value in expected[key].items():
            assert ranks[key][field] == (pytest.approx(value, abs=1e-4) if isinstance(value, float) else value), field
    check_findings(report, expected)
    if not name.startswith("awkward"):
        assert site.value("SELECT count(*) FROM kernels WHERE flags & 7 > 0") == 0
    if name.split("/")[1] in ("unescaped-names", "cut-off", "impossible-duration", "zero-timestamps", "sync-records"):
        assert "trace.json" in result.stderr

    rows = site.jobs()[0]["rows"]
    assert "already in job" in site.load(TRACES / name).stdout
    assert [job["rows"] for job in site.jobs()] == [rows]


def read_traces(name):
    paths = sorted((TRACES / name).iterdir())
    traces = [json.loads(gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes()) for p in paths]
    return sorted(traces, key=lambda trace: trace["distributedInfo"]["rank"])


def write_traces(folder, traces):
    folder.mkdir()
    for index, trace in enumerate(traces):
        (folder / f"worker-{index}.json").write_text(json.dumps(trace))
    return folder


@pytest.mark.parametrize("name", SEVERAL_RANKS)
def test_renumbered_ranks_and_shifted_clocks_change_no_answer(site, name):
    traces, rng = read_traces(name), random.Random(name)
    numbers = rng.sample(range(len(traces)), len(traces))
    shifts = [rng.randrange(-30_000_000, 30_000_000) for _ in traces]
    for trace, number, shift in zip(traces, numbers, shifts):
        trace["distributedInfo"]["rank"] = number
        for event in trace["traceEvents"]:
            event["ts"] += shift
            if members := event["args"].get("Process Group Ranks"):
                event["args"]["Process Group Ranks"] = str([numbers[rank] for rank in json.loads(members)])
    site.load(write_traces(site.folder / "moved", traces))
    report = site.report()
    check_findings(report, EXPECTED[name], numbers.__getitem__)
    if name == "stragglers/long-last-stage":
        for rank in report["ranks"]:
            shift = shifts[numbers.index(rank["rank"])] - shifts[numbers.index(0)]
            assert rank["clock_offset_ns"] == pytest.approx(shift * 1000, abs=2e6)


@pytest.mark.parametrize("name", ["flight-recorder/gpu-error", "flight-recorder/gil-locked"])
def test_dumps_give_the_same_culprits_renumbered_as_json_and_without_the_culprits_own(site, name):
    rng, culprits = random.Random(name), EXPECTED[name]["found"]["hang"]
    numbers = rng.sample(range(16), 16)
    (site.folder / "moved").mkdir()
    for rank, number in enumerate(numbers):
        dump, shift = pickle.loads((TRACES / name / f"_dump_{rank}").read_bytes()), rng.randrange(10**11)
        for group in dump["pg_config"].values():
            group["ranks"] = str([numbers[member] for member in json.loads(group["ranks"])])
        for entry in dump["entries"]:
            entry["time_created_ns"] += shift
        (site.folder / "moved" / f"trace_{number}.json").write_text(json.dumps(dump))
    site.load(site.folder / "moved")
    check_findings(site.report(), EXPECTED[name], numbers.__getitem__)

    site.load("--job", "rest", *(TRACES / name / f"_dump_{rank}" for rank in range(16) if rank not in culprits))
    assert faults(site.report()) == {"hang": culprits}
    for job in json.loads(site.gputrace("jobs", site.store, "--json").stdout):
        assert 0 <= job["last_seen_ns"] - job["started_ns"] < 3600 * 10**9


@pytest.mark.parametrize(
    ("name", "kept", "fields", "stragglers"),
    [
        ("stragglers/slow-worker", [rank for rank in range(16) if rank != 6], None, [0]),
        ("stragglers/slow-worker", range(4), None, [0]),
        ("stragglers/slow-worker", range(16), ["Src Rank", "Dst Rank"], [0]),
        ("stragglers/long-last-stage", range(1, 8), None, None),
        ("stragglers/long-last-stage", range(8), ["Collective name"], None),
        ("stragglers/uneven-sequences", range(32), None, None),
    ],
)
def test_missing_files_and_fields_accuse_no_one_else(site, name, kept, fields, stragglers):
    traces = [trace for rank, trace in enumerate(read_traces(name)) if rank in kept]
    for event in (event for trace in traces for event in trace["traceEvents"]):
        event["args"] = {key: value for key, value in event["args"].items() if key not in (fields or [])}
    site.load(write_traces(site.folder / "part", traces))
    assert faults(site.report()).get("straggler") == stragglers


def stretch(traces, worker, factor):
    """Lengthens one worker's compute, and moves all that depends on it. Each operation keeps its own transfer."""
    meetings, kernels = defaultdict(list), []
    for rank, trace in enumerate(traces):
        counts = defaultdict(int)
        for event in sorted(trace["traceEvents"], key=lambda event: event["ts"]):
            args = event["args"]
            if "Collective name" in args:
                members = json.loads(args["Process Group Ranks"])
                ends = (
                    members[args.get("Src Rank", members.index(rank))],
                    members[args.get("Dst Rank", members.index(rank))],
                )
                lane = (args["Process Group Name"], ends if ends[0] != ends[1] else None)
                counts[lane] += 1
                event["meeting"] = meetings[lane, counts[lane]]
                event["meeting"].append(event)
            kernels.append((rank, event))
    moments = [[] for _ in traces]
    for index, (rank, event) in enumerate(kernels):
        # Rounding lets a kernel start a few microseconds before the one that it follows has ended.
        event["dur"] = max(event["dur"] - 20, 0)
        moments[rank] += [(event["ts"], 1, index), (event["ts"] + event["dur"], 0 if event["dur"] else 2, index)]
    moments = [sorted(own, reverse=True) for own in moments]
    # By rank: when its last kernel ended, before and after. Whatever follows keeps its distance from that.
    reached = [(0, 0)] * len(traces)
    for _ in range(len(kernels)):
        for rank, own in enumerate(moments):
            while own:
                time, edge, index = own[-1]
                event = kernels[index][1]
                # The workers' clocks differ by a little.
                awaited = [part for part in event.get("meeting", [event]) if part["ts"] <= time + 5000]
                if edge != 1 and any("start" not in part for part in awaited):
                    break
                event["start" if edge == 1 else "end"] = time - reached[rank][0] + reached[rank][1]
                if edge != 1 and event["cat"] == "kernel":
                    scale = factor if rank == worker and "meeting" not in event else 1
                    length = max(time - max(part["ts"] for part in awaited), 0) * scale
                    event["end"] = max(part["start"] for part in awaited) + round(length)
                    reached[rank] = (time, max(reached[rank][1], event["end"]))
                own.pop()
        if not any(moments):
            break
    for _, event in kernels:
        event.pop("meeting", None)
        event["ts"] = event.pop("start")
        event["dur"] = max(event.pop("end") - event["ts"], 0)


@pytest.mark.parametrize(
    ("name", "worker", "factor"),
    [
        *[("stragglers/long-last-stage", worker, factor) for worker in (0, 3, 4, 7) for factor in (1.1, 1.5)],
        *[("stragglers/slow-worker", worker, factor) for worker in (6, 13) for factor in (1.1, 1.5)],
        *[("stragglers/uneven-sequences", worker, 1.3) for worker in (5, 40)],
        *[pytest.param("stragglers/uneven-sequences", worker, 2, marks=pytest.mark.thorough) for worker in (5, 40)],
    ],
)
def test_a_worker_that_is_slowed_in_a_real_trace_is_named(site, name, worker, factor):
    traces = read_traces(name)
    stretch(traces, worker, factor)
    site.load(write_traces(site.folder / "stretched", traces))
    assert faults(site.report()).get("straggler") == [*EXPECTED[name]["found"].get("straggler", []), worker]


@pytest.mark.parametrize(
    ("name", "slowed", "stragglers", "late"),
    [
        ("stragglers/slow-worker", None, [0], None),
        ("stragglers/long-last-stage", None, None, None),
        ("stragglers/long-last-stage", 4, None, [4]),
        ("stragglers/uneven-sequences", None, None, [0]),
        ("awkward/lost-records", None, None, None),
        ("awkward/skewed-clock", None, [1], None),
    ],
)
def test_without_kernels_only_culprits_are_accused(site, name, slowed, stragglers, late):
    traces = read_traces(name)
    if slowed:
        stretch(traces, slowed, 1.5)
    site.load(write_traces(site.folder / "traces", traces))
    forget_kernels(site.store)
    report = site.report()
    assert (report["kernels"], report["slowdown"]) == ([], None)
    assert faults(report) == ({"straggler": stragglers} if stragglers else {})
    hints = {finding["kind"]: finding["evidence"].get("late_ranks") for finding in report["findings"]}
    assert hints.get("late") == late


def test_memory_agrees_with_the_totals_that_the_trace_records(site):
    [path] = (TRACES / "kineto" / "h100-with-memory").iterdir()
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    events = sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"])
    site.load(path)
    report = site.report("--memory")
    assert faults(report) == {}
    assert sorted(heap["space"] for heap in report["memory"]) == ["device", "host"]
    for heap in report["memory"]:
        own = [event["args"] for event in events if event["args"]["Device Type"] == (heap["space"] == "device")]
        assert heap["peak_bytes"] == max(args["Total Allocated"] for args in own)
        assert heap["peak_bytes"] == sum(share["bytes"] for share in heap["at_peak"])
        assert heap["allocated_bytes"] == own[-1]["Total Allocated"]
        assert (heap["reserved_bytes"] or 0) == max(args["Total Reserved"] for args in own)
        first_seen = {args["Addr"]: args["Bytes"] for args in reversed(own)}
        assert heap["unmatched_frees"] == sum(size < 0 for size in first_seen.values())
