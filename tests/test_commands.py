import os
import re
import shutil
import signal
import subprocess
import sys

import duckdb
import polars
import pytest
from harness import GPUTRACE, ROOT, agent, await_pause, eventually, finish, query, stop


def test_run_passes_on_input_output_and_status(site, script):
    process = site.start(GPUTRACE, "run", "sh", "-c", f"cat; {script} range x; exit 42")
    assert finish(process, 42, "hello\n").stdout == "hello\n"
    assert query(site.folder / "gputrace-store", "SELECT name FROM ranges") == [("x",)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_run_passes_on_signals_both_ways(site, script, number):
    process = site.start(GPUTRACE, "run", "--store", site.store, script, "range", "x", "pause", 0)
    await_pause(process)
    process.send_signal(number)
    assert process.wait(60) == -number
    assert f"signal {int(number)}" in finish(process, -number).stderr
    assert site.query("SELECT name FROM ranges") == [("x",)]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_run_delivers_a_signal_once(site, send):
    program = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("paused", flush=True)
signal.sigwait([signal.SIGTERM])
print("again" if signal.sigtimedwait([signal.SIGTERM], 1) else "once")
"""
    process = site.start(GPUTRACE, "run", sys.executable, "-c", program)
    await_pause(process)
    send(process.pid, signal.SIGTERM)
    assert finish(process).stdout == "once\n"


def test_run_says_how_to_send_the_rows_of_a_process_that_outlives_it(site, script):
    site.store = site.folder / "it's here"
    daemon = f"{script} range x pause 0 <&3 >fifo 2>&1 & read line <fifo"
    process = site.start(
        GPUTRACE, "run", "--store", site.store, "--job", "j", "sh", "-c", f"mkfifo fifo; exec 3<&0; {daemon}"
    )
    process.wait(60)
    [advice] = finish(process, stdin="\n").stderr.splitlines()
    site.call(script, "range", "other job", env=agent(site.reserve_port()))
    command = advice.split("to send them: gputrace")[1]
    eventually(lambda: "of job j\n" in site.call("sh", "-c", f"{GPUTRACE} {command}").stdout)
    assert site.query("SELECT name FROM ranges") == [("x",)]


def test_each_nodes_run_leaves_a_multi_node_job_its_shared_name(site, script):
    shared = "WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 LOCAL_RANK=0 MASTER_ADDR=head MASTER_PORT=1"
    for rank in range(2):
        site.run("sh", "-c", f"{shared} RANK={rank} {script} range x")
    assert [(job["ranks"], job["world_size"]) for job in site.jobs()] == [(2, 2)]


def test_run_leaves_signals_and_descriptors_as_it_found_them(site):
    command = ["sh", "-c", "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"]
    assert site.run(*command).stdout == site.call(*command).stdout


def test_two_runs_of_one_command_do_not_mix(site, script):
    for job in (None, None, "named", "named"):
        site.run(script, "steps", 1, job=job)
    runs = [(job["job"], job["attempt"], job["state"]) for job in site.jobs()]
    assert runs[:2] == [("named", 1, "exited"), ("named", 0, "exited")]
    assert all(re.fullmatch(r"script-\d{8}-\d{6}-\w{4}", job) for job, *_ in runs[2:])
    assert site.query("SELECT count(*), count(DISTINCT (job, attempt)) FROM steps") == [(4, 4)]


def test_run_uses_a_collector_that_is_set(site, script):
    collector = {"GPUTRACE_COLLECTOR": f"127.0.0.1:{site.serve().port}"}
    result = site.gputrace("run", "--job", "j", script, "range", "x", "signal", 9, env=collector, status=-9)
    assert result.stderr == ""
    assert site.query("SELECT job, signal FROM processes") == [("j", 9)]
    assert not (site.folder / "gputrace-store").exists()


def test_run_says_why_nothing_was_recorded(site, build):
    assert "no process used a device, NVTX or a PyTorch range" in site.run("true").stderr
    assert "ended (exit status: 1) before" in site.run("false", status=1).stderr
    assert "linked statically" in site.run(build("programs/script.c", "-static", "-DNVTX_DISABLE")).stderr
    assert 'cannot run "no-such-program"' in site.run("no-such-program", status=127).stderr


def test_run_folds_many_ranks_and_shows_the_one_that_failed(site, script):
    launch = f"for r in $(seq 0 19); do RANK=$r WORLD_SIZE=21 {script} steps 1 exit $((r == 18)) & done; wait"
    lines = site.run("sh", "-c", launch).stderr.splitlines()
    assert "20 of 21 ranks" in lines[0]
    assert [line.split()[0] for line in lines if line.endswith("exit 1")] == ["18"]
    assert any(line.startswith("  and 4 more") for line in lines)
    assert lines[-1].startswith("gputrace: verdict: Rank 18")


@pytest.mark.parametrize("path", ["it's [a] *store* é %41 #1", "name=trial/job=5/store"])
def test_an_awkward_store_path_stays_a_path(site, script, path):
    site.store = site.folder / path
    result = site.run(script, "range", "x", job="007")
    assert site.query("SELECT job, name FROM ranges") == [("007", "x")]
    assert [row[1] for row in duckdb.sql(result.stderr.splitlines()[-3]).fetchall()] == ["x"]


def test_a_store_reads_while_empty_and_after_a_move(site, script):
    stop(site.serve())
    assert site.gputrace("jobs", site.store).stdout == "no jobs yet\n"
    assert site.query("SELECT * FROM kernels") == []
    assert polars.scan_parquet(site.store / "kernels").collect().schema["name"] == polars.String
    site.run(script, "range", "x")
    site.store = shutil.move(site.store, site.folder / "moved")
    site.run(script, "range", "y")
    assert site.query("SELECT name FROM ranges ORDER BY ALL") == [("x",), ("y",)]


def test_readers_never_see_half_a_file(site, script):
    port = site.serve().port
    writing = site.start("sh", "-c", f"for _ in $(seq 30); do {script} numbered 100; done", env=agent(port))
    while writing.poll() is None:
        assert duckdb.sql(f"SELECT count(*) FROM read_parquet('{site.store}/steps/**/*.parquet')").fetchall() == [(0,)]
        assert polars.scan_parquet(site.store / "ranges").select("name").collect().height <= 3000
    assert site.value("SELECT count(*) FROM ranges") == 3000


def test_jobs_shows_each_state(site, script):
    port = site.serve().port
    running = site.start(script, "range", "x", "pause", 0, env=agent(port, GPUTRACE_JOB="a", RANK=0, WORLD_SIZE=2))
    eventually(site.jobs)
    site.run(script, "range", "x", "signal", 9, job="b", status=-9)
    header, newest, oldest = (line.split() for line in site.gputrace("jobs", "--store", site.store).stdout.splitlines())
    assert (header[:4], newest[:4]) == (["JOB", "ATTEMPT", "STATE", "RANKS"], ["b", "0", "lost", "0"])
    assert oldest[:6] == ["a", "0", "running", "1", "of", "2"]
    finish(running, stdin="\n")
    tables = [folder.name for folder in site.store.iterdir() if folder.is_dir() and folder.name != "_gputrace"]
    rows = sum(site.value(f"SELECT count(*) FROM '{site.store}/{table}/**/*.parquet'") for table in tables)
    assert sum(job["rows"] for job in site.jobs()) == rows


def test_a_closed_pipe_is_no_error(site):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([GPUTRACE, "identify"], stdout=writer, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_bad_arguments_name_their_cause(site):
    (site.folder / "file").write_text("")
    (site.folder / "newer" / "_gputrace").mkdir(parents=True)
    (site.folder / "newer" / "_gputrace" / "format.json").write_text('{"version": 99}')
    taken = site.reserve_port(backlog=1)
    for arguments, status, cause in [
        (["run", "--job", "../x", "true"], 2, "is not a job name"),
        (["run", "--store", "file/store", "true"], 1, "Not a directory"),
        (["run", "--store", "ftp://127.0.0.1", "true"], 1, "a folder or an s3:// URL"),
        (["serve", "--listen", f"127.0.0.1:{taken}"], 1, "Address already in use"),
        (["serve", "--listen", "127.0.0.1:0", "--store", "newer"], 1, "upgrade gputrace"),
        (["jobs", "missing"], 1, "no such folder"),
        (["jobs", "."], 1, "not a gputrace store"),
        (["recover"], 1, "say where to send it"),
        (["recover", "--collector", "a:b"], 1, "is not host:port"),
    ]:
        assert cause in site.gputrace(*arguments, status=status).stderr


def test_bad_settings_get_a_line_each_and_the_job_runs_on(site, script):
    settings = {"GPUTRACE_STALL": "soon", "GPUTRACE_RECORD": "+everything", "GPUTRACE_JOB": "../x"}
    result = site.call("sh", "-c", f"{script} range x; true", env=agent(site.serve().port, **settings))
    assert sorted(re.findall(r"^gputrace: (GPUTRACE_[A-Z]+).* ignored.*$", result.stderr, re.M)) == sorted(settings)
    assert site.value("SELECT count(*) FROM ranges") == 1

    result = site.call(script, "range", "x", "say", "ran", env=agent("port"))
    assert result.stdout == "ran\n"
    assert "GPUTRACE_COLLECTOR" in result.stderr


def test_a_source_that_is_wanted_and_missing_is_a_gap(site, script):
    site.run(script, "range", "x", env={"CUDA_INJECTION64_PATH": "/opt/other.so", "GPUTRACE_RECORD": "+kernels"})
    assert site.query("SELECT source, reason FROM gaps") == [("cupti", "unavailable")]


def test_steps_are_kept_when_ranges_are_not(site, script):
    site.run(script, "steps", 2, env={"GPUTRACE_RECORD": "-ranges"})
    assert site.query("SELECT step FROM steps ORDER BY ALL") == [(0,), (1,)]
    assert site.query("SELECT DISTINCT name FROM ranges") == [("gputrace.step",)]


def test_the_log_says_what_the_agent_does(site, script):
    site.call(script, "range", "x", env=agent(site.reserve_port(), GPUTRACE_LOG="./agent.log"))
    assert "Connection refused" in (site.folder / "agent.log").read_text()


def test_every_setting_is_documented():
    sources = "".join(path.read_text() for folder in ("agent", "cli") for path in (ROOT / folder).rglob("*.rs"))
    documented = re.findall(r"`(GPUTRACE_[A-Z_]+)`", (ROOT / "docs" / "settings.md").read_text())
    assert set(re.findall(r'"(GPUTRACE_[A-Z_]+)"', sources)) == set(documented)


def test_the_manuals_query_finds_an_open_range(site, script):
    site.run(script, "push", "stuck", "sleep", 100, job="j")
    [sql] = re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / "store.md").read_text(), re.S)
    assert [row[:5] for row in site.query(sql)] == [("j", 0, None, "user", "stuck")]
