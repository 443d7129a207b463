"""The NCCL profiler plugin, against cuda/plugin.py. None of this runs on a GPU: gpu-check/ does that."""

import re
import signal
import subprocess
import sys

import pytest
from harness import LIBRARY, agent, eventually, faults, finish, stop
from toolchain import TESTS, WHEELS, compile_c

JOB = [sys.executable, TESTS / "cuda" / "nccl_job.py"]
WORLD = "abcdef0123456789"


def test_it_offers_the_newest_interface_that_the_real_nccl_asks_for():
    asked = re.findall(rb"ncclProfiler_v(\d+)", (WHEELS / "nccl" / "lib" / "libnccl.so.2").read_bytes())
    offered = re.findall(rb"ncclProfiler_v(\d+)", subprocess.check_output(["nm", "--dynamic", LIBRARY]))
    assert sorted(map(int, offered)) == list(range(4, max(map(int, asked)) + 1))


@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_operations_have_their_number_size_peer_and_device_time(site, version):
    site.run(*JOB, "forms", 2, 4, env={"VERSION": version})
    assert site.query("SELECT op, seq, peer, bytes, dtype FROM collectives ORDER BY start_ns") == [
        ("all_reduce", 0, None, 400, "float32"),
        ("all_gather", 1, None, 800, "bfloat16" if version > 4 else None),
        ("send", 0, 3, 20, "float16"),
        ("reduce_scatter", 2, None, 400, "uint8"),
        ("send", 1, 3, 40, "float16"),
        ("recv", 0, 3, 60, "float16"),
        ("all_reduce", 3, None, 400, "float32"),
    ]
    common = "SELECT DISTINCT comm, duration_ns, timing, backend, step, flags, attrs FROM collectives"
    assert site.query(common) == [(WORLD, 1000, "device", "nccl", 0, 0, None)]
    late = "SELECT c.start_ns - r.start_ns, r.duration_ns FROM collectives c, ranges r WHERE seq = 3 AND r.step IS NULL"
    [(after_ns, window_ns)] = site.query(late)
    assert -(10**6) < after_ns < window_ns + 10**6
    assert site.query("SELECT comm, name, size, group_rank FROM groups") == [(WORLD, "world", 4, 2)]
    assert site.query("SELECT comm, count, bytes FROM summaries WHERE name = 'all_reduce'") == [(WORLD, 2, 800)]
    assert site.query("SELECT rank, world_size, source FROM processes") == [(2, 4, "nccl")]
    assert site.query("SELECT * FROM gaps") == []


@pytest.mark.parametrize("version", [4, 5])
def test_late_extra_and_missing_events(site, version):
    site.run(*JOB, "disorder", env={"VERSION": version}, status=-9)
    skipped = 2 if version == 4 else 0
    assert site.query("SELECT bytes, seq, duration_ns, flags FROM collectives ORDER BY op, seq") == [
        (4, 0, 1000, 0),
        (8, 1, 1000, 0),
        (12, 2, None, 1),
        (16, 3, None, 1),
        (20, 4, 1000, 0),
        (24, 5 + skipped, None, 1),
        (28, 6 + skipped, 1000, 0),
    ]


def test_what_an_abort_cuts_off_is_unfinished(site):
    site.run(*JOB, "aborted")
    assert site.query("SELECT seq, duration_ns, flags, attrs FROM collectives") == [(0, None, 4, '{"started":true}')]


def test_operations_that_never_run_are_bounded_and_all_accounted_for(site):
    site.run(*JOB, "flood")
    kept, dropped = site.value("SELECT count(*) FROM collectives"), site.value("SELECT sum(count) FROM gaps")
    assert kept + dropped == 17_000
    assert site.value("SELECT min(seq) FROM collectives") == 0


@pytest.mark.parametrize(
    ("version", "scene", "is_timed_afterwards", "rows", "gap"),
    [
        (4, "capture", False, [], "NCCL 2.27"),
        (5, "capture", False, [(0, "all_gather", None), (1, "all_reduce", None)], "inside CUDA graphs"),
        (5, "capture_without_nccl", True, [(0, "all_gather", None), (1, "all_reduce", 1000)], None),
    ],
)
def test_times_are_not_asked_for_in_a_capture_nor_after_one_of_nccl(
    site, driver, version, scene, is_timed_afterwards, rows, gap
):
    assert site.run(*JOB, scene, env={**driver, "VERSION": version}).stdout.split() == [
        "False",
        str(is_timed_afterwards),
    ]
    assert site.query("SELECT seq, op, duration_ns FROM collectives ORDER BY seq") == rows
    assert [gap in detail for (detail,) in site.query("SELECT detail FROM gaps")] == [True] * bool(gap)


@pytest.mark.parametrize("version", [5, 6])
def test_times_that_nccl_miscounts_are_left_out_and_never_waited_for(site, version):
    assert site.run(*JOB, "all_to_all", env={"VERSION": version}).stdout.split() == ["True"] * 3 + [str(version == 5)]
    assert site.query(f"SELECT comm = '{WORLD}', op, seq, duration_ns FROM collectives ORDER BY ALL") == [
        (False, "all_reduce", 0, 1000),
        (False, "broadcast", 1, 1000 if version == 5 else None),
        (True, "all_reduce", 0, None),
        (True, "broadcast", 1, None),
        (True, "send", 0, None),
    ]


def test_broadcasts_with_no_plan_are_rows_and_several_roots_end_the_timing(site):
    assert site.run(*JOB, "broadcasts", env={"VERSION": 7}).stdout.split() == ["True", "True", "False"]
    assert site.query("SELECT seq, bytes, dtype, flags FROM collectives ORDER BY seq") == [
        (seq, 8, "int64", 1) for seq in range(5)
    ]


def test_ranks_job_and_peers_come_from_the_largest_communicator(site):
    server = site.serve()
    variables = agent(server.port, rank=None, GPUTRACE_JOB=None)
    for rank in [site.start(*JOB, "subgroup_first", rank, 4, env=variables) for rank in range(4)]:
        finish(rank)
    stop(server)
    assert site.query("SELECT DISTINCT job, attempt FROM processes") == [(f"nccl-{WORLD}", 0)]
    assert site.query("SELECT rank, peer FROM collectives ORDER BY ALL") == [(0, 2), (1, 3), (2, 0), (3, 1)]


@pytest.mark.parametrize(
    ("words", "variables", "rank"), [(["forms", 2, 4], {"RANK": 7}, 7), (["two_ranks_in_one"], {}, None)]
)
def test_a_communicator_is_no_rank_beside_a_better_source_or_for_several(site, words, variables, rank):
    site.run(*JOB, *words, env=variables)
    assert site.query("SELECT rank FROM processes") == [(rank,)]


def test_pytorchs_range_is_no_second_row(site):
    site.run(*JOB, "with_pytorch")
    assert site.query("SELECT op, backend, timing FROM collectives ORDER BY start_ns") == [
        ("broadcast", "nccl", "host"),
        ("all_reduce", "nccl", "device"),
        ("all_reduce", "nccl", "device"),
        ("barrier", "gloo", "host"),
    ]


@pytest.mark.parametrize(
    ("scene", "detail", "expected"),
    [
        ("hang", "full", {"hang": [3]}),
        ("hang", "summary", {"hang": [3]}),
        ("untimed_hang", "full", {"hang": [3]}),
        ("mismatch", "summary", {"mismatch": [1]}),
    ],
)
def test_a_live_job_that_is_stuck_names_its_rank(site, scene, detail, expected):
    port = site.serve().port
    for rank in range(4):
        site.start(
            *JOB,
            scene,
            rank,
            4,
            env=agent(port, rank, WORLD_SIZE=4, RANK=rank, GPUTRACE_STALL="1s", GPUTRACE_DETAIL=detail),
        )
    stalled = "SELECT count(DISTINCT rank) FROM heartbeats WHERE time_ns > progress_ns + 3e9 AND stalled"
    eventually(lambda: site.value(stalled) == 4)
    assert faults(site.report()) == expected
    started = site.query("""
        SELECT attrs FROM pending WHERE rank = 0 AND kind = 'collective' QUALIFY time_ns = max(time_ns) OVER ()""")
    assert started == [('{"started":true}',)] * (scene != "untimed_hang")


@pytest.mark.parametrize(
    ("scene", "is_early", "expected"),
    [
        ("left_behind", True, ("silent", [2])),
        ("all_inside", True, ("silent", [2])),
        ("left_behind", False, ("device", [2])),
        ("all_inside", False, ("inside", [])),
    ],
)
def test_a_rank_that_freezes_in_an_operation_is_the_cause_unless_the_hang_came_first(site, scene, is_early, expected):
    port = site.serve().port

    def start(rank, stall):
        return site.start(*JOB, scene, rank, 4, env=agent(port, rank, WORLD_SIZE=4, RANK=rank, GPUTRACE_STALL=stall))

    frozen = start(2, "1h")
    eventually(lambda: site.value("SELECT count(*) FROM pending WHERE kind = 'collective'"))
    if is_early:
        frozen.send_signal(signal.SIGSTOP)
    for rank in (0, 1, 3):
        start(rank, "1s")
    eventually(lambda: site.value("SELECT count(DISTINCT rank) FROM heartbeats WHERE stalled") == 3)
    last, first_stalled = "max(time_ns) FILTER (rank = 2)", "min(time_ns) FILTER (stalled)"
    eventually(lambda: is_early or site.value(f"SELECT {last} > {first_stalled} + 4e9 FROM heartbeats"))
    frozen.send_signal(signal.SIGSTOP)
    eventually(lambda: site.value(f"SELECT max(time_ns) > {last} + 9e9 FROM heartbeats"))
    assert [(found["cause"], found["ranks"]) for found in site.report()["findings"]] == [expected]


@pytest.mark.parametrize("place", ["variable", "default name", "settings"])
def test_the_users_own_plugin_keeps_working(site, place):
    (site.folder / "own.c").write_text('const char *ncclProfiler_v4[6] = {"own"};')
    name = "libnccl-profiler.so" if place == "default name" else "libnccl-profiler-own.so"
    own = compile_c(site.folder / "own.c", site.folder / name, "-shared", "-fPIC")
    if place == "settings":
        (site.folder / ".nccl.conf").write_text("# ours\nNCCL_PROFILER_PLUGIN=own\n")
    variables = {"LD_LIBRARY_PATH": site.folder, "NCCL_PROFILER_PLUGIN": own if place == "variable" else None}
    assert site.run(*JOB, "name", env=variables).stdout == "own\n"
    assert "left in place" in site.value("SELECT detail FROM gaps WHERE source = 'nccl'")


def test_an_older_nccl_is_a_gap(site):
    assert site.run(*JOB, "name", env={"VERSION": 3}).stdout == "none\n"
    assert "older than 2.27" in site.value("SELECT detail FROM gaps")
