"""`gputrace export`. Perfetto's own schema decodes the protobuf, and its trace processor loads both forms."""

import collections
import sys

import pytest
import timelines
import trace_processor
from harness import ROOT, agent, eventually, query
from toolchain import TESTS
from traces import EPOCH_US, all_reduce, data_parallel, event, kernel, save, trace

FORMS = ["pftrace", "json"]
CATEGORIES = {
    "steps": ["step"],
    "kernels": ["kernel"],
    "copies": ["gpu_memcpy", "gpu_memset"],
    "calls": ["cuda_runtime"],
    "ranges": ["cpu_op", "python_function", "user_annotation"],
    "collectives": ["collective"],
    "gaps": ["gap"],
}
HOSTILE = '<script>"\\\x1b[2J; é'
SKEW_US = 7_000_000
SHARED = ROOT.parent / "shared" / "traces"


def export(site, form, *options):
    site.said = site.gputrace("export", site.store, "--output", f"out.{form}", *options).stderr
    return timelines.read(site.folder / f"out.{form}")


def rank_of(found):
    return int(found.process.split()[1])


def import_job(site):
    """Rank 2 is slow, and each clock is 7 s ahead of the last. Some spans straddle others."""

    def add(rank, step, events):
        start_us, launch = events[-2]["ts"], step + 1
        memory = {"Bytes": 8, "Addr": step, "Device Type": 1, "Device Id": 0, "Total Allocated": 8 * launch}
        events += [
            event("cuda_runtime", "cudaLaunchKernel", start_us, 5, correlation=launch),
            event("cpu_op", "aten::mm", start_us, 9),
            event("user_annotation", "straddles", start_us + 3, 20),
            kernel(HOSTILE, start_us + 10, 40, 8, correlation=launch, grid=[4, 2, 1], block=[32, 1, 1]),
            kernel("begins early", start_us + 49, 10, 8),
            event("gpu_memcpy", "Memcpy HtoD", start_us + 70, 3, device=0, stream=9, bytes=64),
            {**event("cpu_instant_event", "[memory]", start_us + 1, 0, **memory), "ph": "i"},
        ]

    compute_us, skew_us = lambda rank, _: 900 if rank == 2 else 100 + rank, lambda rank: rank * SKEW_US
    site.load(data_parallel(site.folder / "job", compute_us, steps=6, skew_us=skew_us, change=add))


def assert_counts(site, timeline, where="true"):
    for table, categories in CATEGORIES.items():
        drawable = "start_ns IS NOT NULL AND flags & 2 = 0" if table != "gaps" else "true"
        condition = where if table != "gaps" or where == "true" else "false"
        stored = site.value(f"SELECT count(*) FROM {table} WHERE {condition} AND {drawable}")
        assert len(timeline.of(*categories)) == stored, table


@pytest.mark.parametrize("form", [*FORMS, "json.gz"])
def test_every_row_is_there_on_one_clock_with_its_arrows(site, form):
    import_job(site)
    timeline = export(site, form)
    assert site.said == f"gputrace: wrote 264 slices and 24 readings of 4 processes of job job to out.{form}\n"
    assert_counts(site, timeline)
    for table in ("kernels", "calls", "ranges"):
        stored = site.query(f"SELECT rank, name, start_ns - rank * {SKEW_US * 1000}, duration_ns FROM {table}")
        drawn = [(rank_of(one), one.name, one.start_ns, one.duration_ns) for one in timeline.of(*CATEGORIES[table])]
        assert sorted(drawn) == sorted(stored)
    assert {one.track for one in timeline.slices} == {
        *("steps", "thread 7", "collectives 0"),
        *(f"device 0 stream {stream}" for stream in (7, 8, 9, 20)),
    }
    launches = [(call, work) for call, work in timeline.flows if call.category == "cuda_runtime"]
    assert len(launches) == 24
    for call, work in launches:
        assert (work.name, work.process, work.start_ns) == (HOSTILE, call.process, call.start_ns + 10_000)
    arrivals = [
        (one.args["seq"], other.args["seq"], rank_of(one), rank_of(other))
        for one, other in timeline.flows
        if one.category == "collective"
    ]
    assert sorted(arrivals) == [(seq, seq, *pair) for seq in range(6) for pair in [(0, 1), (1, 3), (3, 2)]]
    assert len(timeline.flows) == 24 + 18
    levels = [reading[1:] for reading in timeline.readings if reading[0] == "rank 3 on gpu03"]
    assert levels == [
        ("pytorch device 0 allocated_bytes", (EPOCH_US + 1900 * step + 1) * 1000, 8 * step + 8) for step in range(6)
    ]


@pytest.mark.conda
@pytest.mark.parametrize("form", ["pftrace", "json.gz"])
def test_perfettos_trace_processor_takes_all_of_it(site, form):
    import_job(site)
    timeline = export(site, form)
    troubles, slices, flows, readings, parents = trace_processor.ask(
        site.folder / f"out.{form}",
        "SELECT name, value FROM stats WHERE value > 0 AND severity != 'info'",
        """INCLUDE PERFETTO MODULE slices.with_context;
        SELECT process_name, category, name, ts, dur FROM thread_or_process_slice""",
        """SELECT one.name, other.name AS other FROM flow JOIN slice one ON one.id = slice_out
        JOIN slice other ON other.id = slice_in""",
        """SELECT process.name, ts, value FROM counter JOIN process_counter_track track ON track.id = track_id
        JOIN process USING (upid)""",
        """SELECT DISTINCT parent.name AS outer_name, slice.name FROM slice
        JOIN slice parent ON parent.id = slice.parent_id""",
    )
    assert troubles == []
    base_ns = 0 if form == "pftrace" else EPOCH_US * 1000
    drawn = [(one.process, one.category, one.name, one.start_ns - base_ns, one.duration_ns) for one in timeline.slices]
    assert sorted(slices) == sorted(drawn)
    assert sorted(flows) == sorted((one.name, other.name) for one, other in timeline.flows)
    assert sorted(readings) == sorted((name, time_ns - base_ns, value) for name, _, time_ns, value in timeline.readings)
    assert ("aten::mm", "cudaLaunchKernel") in parents


def test_ranks_and_steps_are_chosen_and_stay_aligned(site):
    import_job(site)
    timeline = export(site, "pftrace", "--ranks", "2-3,9", "--steps", "4-5")
    assert "gputrace: there are no rows of rank 9\n" in site.said
    assert_counts(site, timeline, "rank >= 2 AND step >= 4")
    steps = sorted((one.name, rank_of(one), one.start_ns) for one in timeline.of("step"))
    assert steps == [(f"step {step}", rank, (EPOCH_US + 1900 * step) * 1000) for step in (4, 5) for rank in (2, 3)]


@pytest.mark.parametrize("options", [[], ["--ranks", "1,3", "--steps", "2-3"]])
def test_json_that_is_imported_again_has_the_same_rows(site, options):
    import_job(site)
    export(site, "json.gz", *options)
    site.gputrace("import", "--store", site.folder / "again", "--job", "job", "out.json.gz")
    where = "WHERE rank IN (1, 3) AND step IN (2, 3)" if options else ""
    for table in ("kernels", "copies", "calls", "ranges", "collectives", "steps"):
        rows = f"SELECT * EXCLUDE (process, date, hour) FROM {table} {where} ORDER BY ALL"
        assert query(site.folder / "again", rows.replace(where, "")) == site.query(rows) != [], table


@pytest.mark.parametrize("form", FORMS)
def test_unnumbered_operations_are_linked_and_what_has_no_time_is_counted(site, form):
    for rank, (name, peer) in enumerate([("send", "Dst Rank"), ("recv", "Src Rank")]):
        pairwise = all_reduce(EPOCH_US + rank, 9 - rank, [0, 1], **{"Collective name": name, peer: 1 - rank})
        events = [pairwise, all_reduce(EPOCH_US + 20 + rank, 9 - rank, [0, 1]), kernel("bad", EPOCH_US, -5, 8)]
        save(site.folder / "job" / f"{rank}.json", trace(events, rank, 3))
    save(site.folder / "job" / "2.json", trace([kernel("alone", EPOCH_US, 5)], 2, 3))
    site.load(site.folder / "job")
    timeline = export(site, form)
    assert [(one.name, other.name) for one, other in timeline.flows] == [("send", "recv"), ("all_reduce",) * 2]
    assert site.said.splitlines()[:2] == [
        "gputrace: no collective links rank 2 to the first rank, so the clocks may differ",
        "gputrace: left out 2 rows with no start or an impossible time",
    ]


def test_a_hang_shows_what_is_still_open_and_its_stacks_fold(site):
    port, job = site.serve().port, [sys.executable, TESTS / "cuda" / "nccl_job.py", "hang"]
    for rank in range(4):
        site.start(*job, rank, 4, env=agent(port, rank, GPUTRACE_STALL="1s"))
    eventually(lambda: site.value("SELECT count(DISTINCT rank) FROM samples WHERE language = 'python'") == 4, 90)
    timeline = export(site, "pftrace")
    still_open = sorted((rank_of(one), one.name, one.args["note"]) for one in timeline.of("pending"))
    waits = [(0, "all_reduce"), (1, "all_reduce"), (2, "all_gather"), (2, "all_reduce")]
    assert still_open == [(*wait, "had not ended") for wait in waits]
    assert min(one.duration_ns for one in timeline.of("pending")) > 0.9e9
    assert {name for _, name, *_ in timeline.readings} >= {"metric rss_bytes"}

    folded = site.gputrace("export", site.store, "--ranks", "1-3", "--output", "-", "--format", "folded").stdout
    [line] = (line for line in folded.splitlines() if line.startswith("python;"))
    frames, weight = line.rsplit(" ", 1)
    assert [frame.split()[0] for frame in frames.split(";")] == ["python", "<module>", "hang"]
    assert int(weight) >= 3


@pytest.mark.parametrize("detail", ["full", "summary"])
def test_a_live_job_has_its_helpers_memory_and_allocations_stacks(site, with_cupti, detail):
    program = f"""
import os, sys
sys.path.insert(0, {str(TESTS / "cuda")!r})
import device, gputrace
device.call("cuInit", 0)
def grow():
    device.make("cuMemAlloc_v2", 100)
grow.__code__ = grow.__code__.replace(co_name="a;b\\n", co_qualname="a;b\\n")
for _ in range(3):
    with gputrace.step():
        grow()
        device.launch(device.function("gemm"))
if os.fork():
    os.wait()
else:
    with gputrace.range("in a helper"):
        pass
"""
    settings = {"GPUTRACE_RANK": 0, "GPUTRACE_RECORD": "+kernels,+stacks", "GPUTRACE_DETAIL": detail}
    site.run(sys.executable, "-c", program, env={**with_cupti, **settings})
    timeline = export(site, "json")
    assert_counts(site, timeline)
    levels = [value for _, name, _, value in timeline.readings if name == "cuda device 0 allocated_bytes"]
    assert list(dict.fromkeys(levels)) == [100, 200, 300]
    if detail == "full":
        assert [one.process.split()[0] for one in timeline.slices if one.name == "in a helper"] == ["helper"]
        assert [(call.name, work.name) for call, work in timeline.flows] == [("cuLaunchKernel", "gemm")] * 3
        for stacks, frame, weight in [("allocations", ";a,b? (<string>:7);", 300), ("launches", ";launch (", 3)]:
            site.gputrace("export", site.store, "--output", "out.folded", "--stacks", stacks)
            [line] = (site.folder / "out.folded").read_text().splitlines()
            assert frame in line
            assert line.endswith(f") {weight}")


def test_what_retention_has_deleted_is_said(site):
    import_job(site)
    site.gputrace("compact", site.store, "--retain-detail-age", "1ms")
    assert {one.category for one in export(site, "json").slices} == {"step"}
    assert "gputrace: by retention, all per-event rows are deleted" in site.said.splitlines()


def test_what_cannot_be_exported_says_why_and_leaves_no_file(site):
    import_job(site)
    for options, status, cause in [
        (["-o", "out.txt"], 1, "does not end in .pftrace, .json, .json.gz or .folded"),
        (["-o", "out.json", "--ranks", "7"], 1, "job job has none of those ranks; it has ranks 0-3"),
        (["-o", "out.json", "--ranks", "3-1"], 2, "expected ranks such as 0,2-5"),
        (["-o", "out.json", "--steps", "9"], 1, "has only steps 0-5"),
        (["-o", "out.json", "--job", "other"], 1, "has no job other"),
        (["-o", "out.json", "--stacks", "threads"], 1, "--stacks is only for a .folded file"),
        (["-o", "out.folded"], 1, "has no stacks of threads"),
        (["-o", "no/out.json"], 1, 'cannot create "no/out.json"'),
        (["-o", "/dev/full", "--format", "json"], 1, "No space left on device"),
    ]:
        assert cause in site.gputrace("export", site.store, *options, status=status).stderr
    next(site.store.glob("calls/job=job/*/*/*.parquet")).write_text("damaged")
    assert "cannot read" in site.gputrace("export", site.store, "-o", "out.json", status=1).stderr
    assert not list(site.folder.glob("out.*"))


@pytest.mark.shared
@pytest.mark.parametrize("case", ["kineto/rank-3-of-8", "stragglers/slow-worker", "awkward/impossible-duration"])
def test_real_traces_keep_their_kernels(site, case):
    site.load(SHARED / case)
    kernels = "SELECT rank, name, start_ns, duration_ns, device, stream, step FROM kernels WHERE flags = 0 ORDER BY ALL"
    for form in FORMS:
        timeline = export(site, form)
        assert_counts(site, timeline)
        drawn = collections.Counter((one.name, one.duration_ns) for one in timeline.of("kernel"))
        assert drawn == collections.Counter((row[1], row[3]) for row in site.query(kernels))
    site.gputrace("import", "--store", site.folder / "again", "out.json")
    assert query(site.folder / "again", kernels) == site.query(kernels)
