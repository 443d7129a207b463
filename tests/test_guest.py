"""A program behaves the same with the agent as without. Each hazard has a program in hazards/."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import LIBRARY, ROOT, agent, await_pause, finish, proceed
from toolchain import compile_c


def same_with_and_without(site, *command):
    untraced = site.call(*command)
    traced = site.call(*command, env=agent(site.serve().port))
    assert (traced.stdout, traced.stderr) == (untraced.stdout, untraced.stderr)
    site.recover()
    return traced


def names(site):
    return [name for (name,) in site.query("SELECT name FROM ranges ORDER BY start_ns")]


def readelf(option):
    return subprocess.run(["readelf", "--wide", option, LIBRARY], check=True, capture_output=True, text=True).stdout


def test_dlsym_keeps_its_caller(site, build):
    layers = [build("hazards/dlsym_next.c", "-shared", "-fPIC", f"-DLAYER={layer}") for layer in (1, 2)]
    program = build("hazards/dlsym_next.c", "-Wl,--no-as-needed", *layers)
    assert same_with_and_without(site, program).stdout == "2 2 2 00000"
    assert names(site) == ["started"]


def test_dlopen_keeps_its_runpath_and_constructors_are_recorded(site):
    (site.folder / "plugins").mkdir()
    compile_c("hazards/dlopen_runpath.c", site.folder / "plugins" / "plugin.so", "-shared", "-fPIC", "-DPLUGIN")
    program = compile_c(
        "hazards/dlopen_runpath.c", site.folder / "host", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/plugins"
    )
    assert same_with_and_without(site, program).stdout == "loaded\n"
    assert names(site) == ["in a constructor", "in a destructor"]


def test_a_child_neither_flushes_nor_repeats_its_parents_events(site, build):
    assert same_with_and_without(site, build("hazards/fork_exec.c")).stderr == "10 11 12 "
    assert names(site) == ["before", "across", "handle"]
    assert site.query("SELECT state, exit_code FROM processes") == [("exited", 0)]


def test_forking_while_threads_record_inherits_no_lock(site, build):
    assert same_with_and_without(site, build("hazards/fork_while_recording.c")).stdout == "0 failures\n"
    assert site.query("SELECT count(*), count(DISTINCT process), max(rank) FROM ranges WHERE name = 'child'") == [
        (30, 30, None)
    ]
    assert site.value("SELECT count(DISTINCT process) FROM ranges WHERE name != 'child'") == 1


def test_children_descriptors_signals_and_errno_are_untouched(site, build):
    output = same_with_and_without(site, build("hazards/no_children.c")).stdout
    assert output.startswith("errno 42\nwait -1 ECHILD\n")
    assert names(site) == ["started"]


def test_waiting_is_unchanged_and_tells_how_each_child_ended(site, build):
    assert same_with_and_without(site, build("hazards/waits_for_children.c")).stdout == "9 15 768 10 12 1\n31 1 1 1\n"
    ended = site.query("SELECT signal, exit_code FROM processes ORDER BY started_ns")
    assert ended == [(9, None), (15, None), (None, 3), (10, None), (12, None), (14, None)]
    assert not list(site.rings.glob("*/pid.*"))


def test_a_child_that_is_not_yet_reaped_tells_how_it_ended(site, script):
    zombie = site.start(script, "range", "x", "signal", 11, env=agent(site.reserve_port()))
    os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
    site.recover()
    assert site.query("SELECT state, signal FROM processes") == [("lost", 11)]


@pytest.mark.parametrize("log", [None, "1"])
def test_closing_every_descriptor_harms_neither_side(site, build, log):
    site.call(build("hazards/closed_descriptors.c"), env=agent(site.serve().port, GPUTRACE_LOG=log))
    assert (site.folder / "victim").read_bytes() == b""
    assert names(site) == ["before", "after"]


@pytest.mark.parametrize("preload", [None, LIBRARY])
def test_it_loads_late_and_needs_no_static_tls(site, build, preload):
    site.call(build("hazards/late_dlopen.c"), LIBRARY, env=agent(site.serve().port, LD_PRELOAD=preload))
    assert site.query("SELECT count(*), count(DISTINCT thread) FROM ranges") == [(1000, 1000)]
    assert "STATIC_TLS" not in readelf("--dynamic")


def test_it_needs_only_glibcs_public_symbols_and_exports_only_its_entry_points():
    needed = set(re.findall(r"Shared library: \[(?:lib)?([a-z]+)", readelf("--dynamic")))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "pthread", "rt", "util", "ld"}
    assert "GLIBC_PRIVATE" not in readelf("--version-info")
    exported = re.findall(r"(?:GLOBAL|WEAK) +DEFAULT +\d+ (\w+)", readelf("--dyn-syms"))
    # test_driver.py holds these to NVIDIA's headers.
    exported = [name for name in exported if not re.fullmatch(r"cu(pti)?[A-Z]\w+", name)]
    # And test_real_hip.py the first to AMD's.
    amd = r"(__|_Z24)?hip[A-Z]\w+|roctx[A-Z]\w+|roctracer_enable_\w+|rocprofiler_(force|register)_\w+"
    ascend = r"(acl(rt|mdl|prof)?|rts?|hal|drv|Hccl|mspti)[A-Z]\w+|InitInjectionMstx|_ZN3atb\w+"
    pytorch_and_api = r"_ZN3c102[57]\w+|_ZN4c10d16ProcessGroupGloo\w+|gputrace_\w+"
    exported = [name for name in exported if not re.fullmatch(f"{amd}|{ascend}|{pytorch_and_api}", name)]
    assert sorted(name[:36] for name in exported) == [
        "InitializeInjection",
        "InitializeInjectionNvtx2",
        "_ZN2at24set_record_function_tls_ERKN",
        "_ZN3c106detail21LogAPIUsageFakeRetur",
        "_ZN3c106detail21LogAPIUsageFakeRetur",
        "_ZN4c10d7BackendC2Eii",
        "dlsym",
        "kill",
        *[f"ncclProfiler_v{version}" for version in (4, 5, 6, 7)],
        *["wait", "wait3", "wait4", "waitid", "waitpid"],
    ]


def test_it_needs_glibc_2_28_at_most():
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", readelf("--version-info")))) <= 28


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_shell_is_unchanged_and_passes_the_agent_on(site, script, shell):
    command = f'echo "$((6 * 7))" | cat; ls /proc/$$/task | wc -l; ls /proc/$$/fd; {script} range child'
    same_with_and_without(site, shell, "-c", command)
    assert site.query("SELECT rank, command LIKE '%script range child' FROM processes") == [(0, True)]


def test_it_sleeps_until_the_first_event(site, script):
    process = site.start(
        script, "status", "Threads", "pause", 0, "range", "x", "pause", 0, env=agent(site.reserve_port())
    )
    assert process.stdout.readline() == "1\n"
    await_pause(process)
    assert not site.rings.exists()
    assert not site.spool.exists()
    proceed(process)
    await_pause(process)
    assert len(site.leftovers()) == 2
    finish(process, stdin="\n")


def test_with_no_collector_it_does_nothing(site, script):
    environment = {"LD_PRELOAD": LIBRARY, "GPUTRACE_STALL": "bad"}
    result = site.call(script, "range", "x", "status", "Threads", "exec", "env", env=environment)
    assert (result.stdout.splitlines()[0], result.stderr) == ("1", "")
    assert "INJECTION" not in result.stdout
    assert not site.rings.exists()


def test_workers_do_not_inherit_their_tasks_rank(site, build):
    task = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}
    site.run(build("hazards/inherited_rank.c"), env=task)
    assert site.query("SELECT name, rank, job FROM ranges ORDER BY ALL") == [
        ("0", 0, "slurm-7"),
        ("1", 1, "slurm-7"),
        ("inherited", None, "slurm-7"),
    ]


def test_a_parent_that_only_starts_the_ranks_gives_up_its_tasks_rank(site, script):
    program = f"""
import nvtx, os, subprocess
nvtx.mark("parent")
ranks = [dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2") for rank in "01"]
for process in [subprocess.Popen([{str(script)!r}, "steps", "1"], env=rank) for rank in ranks]:
    process.wait()
"""
    task = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}
    site.run(sys.executable, "-c", program, env=task)
    assert site.query("SELECT rank, role, attempt FROM processes ORDER BY ALL") == [
        (0, "rank", 0),
        (1, "rank", 0),
        (None, "helper", 0),
    ]


def test_two_processes_with_one_rank_are_kept_apart_and_flagged(site, script):
    port = site.serve().port
    twins = [site.start(script, "range", "x", "pause", 0, env=agent(port, 0)) for _ in range(2)]
    for twin in twins:
        await_pause(twin)
    site.call("sleep", "2.5")
    for twin in twins:
        finish(twin, stdin="\n")
    assert site.query("SELECT rank, attempt FROM ranges ORDER BY ALL") == [(0, 0), (0, 1)]
    assert site.query("SELECT source, reason FROM gaps") == [("identity", "duplicate_rank")]


@pytest.mark.parametrize("before", [[], ["main"]])
def test_the_agents_thread_does_not_outlive_the_programs(site, build, before):
    assert same_with_and_without(site, build("hazards/main_thread_exits.c"), *before).stdout == "from the last thread"
    assert names(site) == [*before, "worker"]


def test_pythons_daemon_threads_outlive_the_wait_at_exit(site, build, python):
    job = [python, ROOT / "tests/hazards/daemon_threads.py", build("programs/mark.c", "-shared", "-fPIC")]
    for _ in range(4):
        site.run(*job)
    assert site.query("SELECT DISTINCT state, exit_code FROM processes WHERE state != 'running'") == [("exited", 0)]


@pytest.mark.parametrize("exit_from", ["main", "thread"])
def test_other_threads_do_not_run_on_after_the_destructors(site, build, exit_from):
    stuck = agent(site.reserve_port(backlog=16))
    assert site.call(build("hazards/threads_at_exit.c"), exit_from, env=stuck).stdout == "result"
    site.recover()
    assert site.query("SELECT state, exit_code FROM processes") == [("exited", 0)]
    assert names(site) == ["main", "exit handler"]
    assert site.leftovers() == []


def test_idle_threads_do_not_starve_a_busy_one(site, build):
    site.run(build("hazards/idle_threads.c"), env={"GPUTRACE_RING_SIZE": "1MiB"})
    assert site.query("SELECT name, count(*) FROM ranges GROUP BY ALL ORDER BY ALL") == [
        ("busy", 20_000),
        ("idle", 300),
    ]


def test_events_from_a_signal_handler_are_recorded_or_counted(site, build):
    handled = int(site.run(build("hazards/signal_handler.c")).stdout)
    assert site.value("SELECT count(*) FROM ranges WHERE name = 'loop'") == 50_000
    dropped = site.value("SELECT sum(count) FROM gaps")
    assert site.value("SELECT count(*) FROM ranges WHERE name = 'handler'") + dropped == handled


def test_a_path_that_ld_preload_cannot_name_still_works(site, script):
    awkward = site.folder / "my tools: new"
    awkward.mkdir()
    for name in ("gputrace", "libgputrace.so"):
        shutil.copy(LIBRARY.with_name(name), awkward)
    site.call(awkward / "gputrace", "run", "--store", site.store, script, "range", "x")
    assert names(site) == ["x"]
