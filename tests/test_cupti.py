"""CUPTI against cupti/standin.c. None of this runs on a GPU: gpu-check/ does that."""

import ctypes.util
import json
import re
import shutil
import sys
import time

import pytest
from harness import agent, await_pause, finish
from toolchain import TESTS, real

KERNELS = {"GPUTRACE_RECORD": "+kernels"}


@pytest.fixture(params=["12.9", "13.0"])
def standin(request, standin_for):
    return standin_for(request.param)


def job(scene, first_library):
    return [sys.executable, TESTS / "cupti" / "job.py", scene, first_library]


def play(site, standin, scene, status=0, **variables):
    return site.run(*job(scene, standin), env={"STANDIN": standin, **KERNELS, **variables}, status=status)


@pytest.mark.parametrize("release", ["12.0", "12.9", "13.0", "13.5"])
def test_every_field_is_read_from_the_right_place(site, standin_for, release):
    play(site, standin_for(release), "fields")

    kernel = "void at::native::kernel<4, float>(float*)"
    assert site.query("SELECT correlation, name, category, duration_ns, graph FROM kernels ORDER BY ALL") == [
        (1, kernel, "compute", 2000, None),
        (5, "in_graph", "compute", 100, 9),
        (5, "ncclDevKernel_AllReduce", "communication", 100, 9),
        (6, "through_both_layers", "compute", 2000, None),
        (7, "triton_kernel", "compute", 10, None),
    ]
    shape = "grid_x, grid_y, grid_z, block_x, block_y, block_z, registers, shared_bytes"
    assert site.query(f"SELECT DISTINCT device, stream, step, flags, {shape} FROM kernels") == [
        (1, 7, 0, 0, 2, 3, 4, 128, 5, 6, 40, 1024)
    ]
    assert site.query("SELECT bytes, kind, peer_device FROM copies ORDER BY ALL") == [
        (64, "fill", None),
        (128, "peer", 3),
        ((5 << 30) + 0, "host_to_device", None),
        ((5 << 30) + 1, "device_to_host", None),
        ((5 << 30) + 2, "device_to_device", None),
        ((5 << 30) + 3, "host_to_host", None),
    ]
    common = "SELECT DISTINCT duration_ns, device, stream, correlation, graph, step, flags FROM copies"
    assert site.query(common) == [(300, 1, 7, 2, None, 0, 0)]
    assert site.query("SELECT correlation, name, result, kernel FROM calls ORDER BY ALL") == [
        (1, "cudaLaunchKernel", 0, kernel),
        (2, "cudaMemcpyAsync", 0, None),
        (3, "cudaMalloc", 2, None),
        (5, "cudaGraphLaunch", 0, None),
        (6, "cudaLaunchKernel", 0, "through_both_layers"),
        (7, "cuLaunchKernelEx", 0, "triton_kernel"),
    ]
    pid = site.value("SELECT pid FROM processes")
    assert site.query("SELECT DISTINCT thread, duration_ns, step FROM calls") == [(pid, 500, 0)]
    after_launch = (
        "SELECT k.start_ns - c.start_ns FROM kernels k JOIN calls c USING (correlation) WHERE correlation = 1"
    )
    assert site.value(after_launch) == 1000
    assert site.query("SELECT device, vendor, name, uuid, memory_bytes, architecture, compute_units FROM devices") == [
        (1, "nvidia", "Stand-in H100", "GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf", 80 << 30, "sm_90", 132)
    ]
    assert site.query("SELECT name, total_ns FROM summaries WHERE kind = 'device' ORDER BY ALL") == [
        ("busy", 4460),
        ("communication", 100),
        ("compute", 4110),
        ("kernel", 4160),
    ]
    version = int(json.loads(site.value("SELECT versions FROM processes"))["cupti"])
    assert (version >= 130000) == release.startswith("13")
    assert site.query("SELECT * FROM gaps") == []


def test_unordered_unfinished_and_zero_time_records(site, standin):
    play(site, standin, "disorder")
    assert site.query("SELECT name, step, start_ns IS NULL, duration_ns, flags FROM kernels ORDER BY correlation") == [
        ("runs_a_step_later", 0, False, 10, 0),
        ("before_its_launch_record", 0, False, 10, 0),
        ("after_the_wrap", 1, False, 2000, 0),
        ("zero", 1, True, None, 1),
        ("backwards", 1, False, -7, 2),
        ("too_early", 1, False, 5, 2),
        ("hung", 1, False, None, 4),
        ("orphan", None, False, 10, 16),
    ]
    assert site.value("SELECT correlation FROM kernels WHERE name = 'after_the_wrap'") == 2**32 + 1
    assert site.value("SELECT count(*) FROM calls c JOIN kernels k USING (correlation) WHERE c.kernel = k.name") == 7
    assert site.query("SELECT sum(count), sum(total_ns) FROM summaries WHERE kind = 'kernel'") == [(8, 2030)]
    assert site.query("SELECT source, reason, count FROM gaps ORDER BY ALL") == [
        ("cupti", "dropped", 17),
        ("cupti", "untimed", 1),
    ]


@pytest.mark.parametrize(
    ("mode", "kernels", "cause"),
    [
        ("taken", 0, "already subscribed"),
        ("future", 0, "version 140000"),
        ("bad buffer", 0, "Reading the rest of a buffer failed"),
        ("no fills", 1, "Enabling fills failed with CUPTI error 14 (CUPTI_ERROR_NOT_COMPATIBLE)"),
    ],
)
def test_a_refusal_is_a_gap_and_the_rest_goes_on(site, standin, mode, kernels, cause):
    result = play(site, standin, "plain", STANDIN_MODE=mode)
    [(source, reason, detail)] = site.query("SELECT source, reason, detail FROM gaps")
    assert (source, reason) == ("cupti", "unavailable")
    assert cause in detail
    assert cause in result.stderr
    assert site.value("SELECT count(*) FROM kernels") == kernels
    assert site.query("SELECT name FROM ranges") == [("still works",)]


@pytest.mark.parametrize("release", ["12.9", "13.0", "13.5"])
def test_the_real_library_attaches_or_says_why_not(site, release):
    site.run(*job("plain", real(release, "libcupti")), env=KERNELS)
    if "cupti" in json.loads(site.value("SELECT versions FROM processes")):
        assert ctypes.util.find_library("cuda"), "it cannot attach without a driver"
    else:
        assert re.match("cupti(Subscribe|GetVersion) failed", site.value("SELECT detail FROM gaps"))
    assert site.query("SELECT name FROM ranges") == [("still works",)]


@pytest.mark.parametrize(
    ("release", "runtime", "cupti"),
    [
        ("13.0", "cu13/lib", "cu13/lib"),
        ("12.9", "cuda_runtime/lib", "cuda_cupti/lib"),
        ("12.9", "lib64", "extras/CUPTI/lib64"),
    ],
)
def test_it_finds_the_library_beside_the_runtime(site, standin_for, release, runtime, cupti):
    for folder in (runtime, cupti):
        (site.folder / folder).mkdir(parents=True, exist_ok=True)
    cudart = shutil.copy(real(release, "libcudart"), site.folder / runtime)
    copies = {version: shutil.copy(standin_for(version), site.folder / cupti) for version in ("12.9", "13.0")}
    site.run(*job("plain", cudart), env={"STANDIN": copies[release], **KERNELS})
    assert site.query("SELECT name FROM kernels") == [("kernel",)]


def test_a_missing_library_is_a_gap(site):
    site.run(*job("plain", "libm.so.6"), env={"GPUTRACE_CUPTI": site.folder / "nowhere.so", **KERNELS})
    assert site.value("SELECT detail FROM gaps").startswith("Cannot load GPUTRACE_CUPTI")


def test_a_forked_child_leaves_cupti_alone(site, standin):
    play(site, standin, "fork")
    assert site.query("SELECT name FROM kernels") == [("once",)]


def test_a_killed_rank_keeps_what_was_flushed_and_says_that_more_may_be_lost(site, standin):
    play(site, standin, "killed", status=-9)
    assert site.query("SELECT name FROM kernels") == [("flushed",)]
    assert site.query("SELECT source, reason, count FROM gaps") == [("cupti", "dropped", None)]


def test_a_flush_that_hangs_does_not_hold_up_the_exit(site, standin):
    environment = agent(site.reserve_port(backlog=16), STANDIN=standin, STANDIN_MODE="hanging flush", **KERNELS)
    process = site.start(*job("pause", standin), env=environment)
    await_pause(process)
    leaving = time.monotonic()
    finish(process, stdin="\n")
    assert time.monotonic() - leaving < 8
    site.recover()
    assert "did not end in time" in site.value("SELECT detail FROM gaps")


def test_many_buffers_are_each_read_once(site, standin):
    play(site, standin, "burst")
    assert site.query("SELECT * FROM gaps") == []
    assert site.query("SELECT count(*), count(DISTINCT correlation), max(flags) FROM kernels") == [
        (200_000, 200_000, 0)
    ]
    assert site.value("SELECT count(DISTINCT correlation) FROM calls WHERE kernel = 'burst'") == 200_000


def test_a_flush_of_many_threads_buffers_loses_none(site, standin_for):
    play(site, standin_for("13.0"), "small_buffers")
    assert site.value("SELECT count(*) FROM kernels") == 200


def test_a_call_that_outlasts_the_one_inside_it_is_kept(site, standin_for):
    play(site, standin_for("13.0"), "long_call")
    assert site.query("SELECT name FROM calls WHERE duration_ns > 3e9") == [("cudaMalloc",)]


def test_kernels_reported_late_are_summed_in_the_window_that_they_ran_in(site, standin_for):
    play(site, standin_for("13.0"), "late_records")
    windows = site.query("SELECT count, last_step - first_step + 1 FROM summaries WHERE kind = 'kernel'")
    assert len(windows) > 1
    assert all(kernels == steps for kernels, steps in windows)


@pytest.mark.parametrize(
    ("variables", "counts"),
    [
        ({"GPUTRACE_RECORD": "+kernels,-calls"}, (5, 6, 0, 1)),
        ({"GPUTRACE_DEVICES": "0,2-5"}, (0, 0, 6, 0)),
    ],
)
def test_settings_choose_what_is_kept(site, standin_for, variables, counts):
    play(site, standin_for("13.0"), "fields", **variables)
    assert (
        tuple(site.value(f"SELECT count(*) FROM {table}") for table in ("kernels", "copies", "calls", "devices"))
        == counts
    )
