"""Nothing is lost or doubled when a rank or an aggregator dies."""

import os
import random
import shutil
import signal
import time

import pytest
from harness import agent, await_pause, eventually, finish, proceed, stop


def assert_numbered_once(site, count, where="true"):
    numbers = f"SELECT count(*), count(DISTINCT name), max(name::int) + 1 FROM ranges WHERE {where}"
    assert site.query(numbers) == [(count, count, count)]
    assert site.value(f"SELECT sum(count) FROM summaries WHERE {where}") == count
    assert site.query(f"SELECT * FROM gaps WHERE {where}") == []


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [
        (["signal", 9], -9, ("lost", None, 9)),
        (["signal", 15], -15, ("lost", None, 15)),
        (["_exit", 3], 3, ("exited", 3, None)),
        (["exec", "true"], 0, ("exited", 0, None)),
        (["exit", 4], 4, ("exited", 4, None)),
    ],
)
@pytest.mark.parametrize("count", [1, 40_000])
def test_no_ending_loses_a_finished_range(site, script, ending, status, state, count):
    site.run(script, "push", "open", "numbered", count, *ending, status=status)
    assert_numbered_once(site, count)
    assert site.query("SELECT state, exit_code, signal FROM processes") == [state]
    assert site.query("SELECT name FROM pending WHERE time_ns = (SELECT max(time_ns) FROM heartbeats)") == [("open",)]
    assert site.leftovers() == []


def test_ranks_killed_at_random_moments_keep_an_unbroken_run_of_ranges(site, script):
    server, moments = site.serve(), random.Random(1)
    for rank in range(8):
        process = site.start(script, "numbered", 100, "pause", 0, "numbered", 10**9, env=agent(server.port, rank))
        await_pause(process)
        proceed(process)
        time.sleep(moments.uniform(0, 0.6))
        process.kill()
        finish(process, -9)
    site.gputrace("recover", "--collector", f"127.0.0.1:{server.port}")
    for rank in range(8):
        count = site.value(f"SELECT count(*) FROM ranges WHERE rank = {rank}")
        assert count >= 100
        assert_numbered_once(site, count, f"rank = {rank}")


def test_a_sibling_ships_for_a_killed_rank(site, script):
    port = site.serve().port
    sibling = site.start(script, "range", "0", "pause", 0, env=agent(port, 0))
    await_pause(sibling)
    site.call(script, "numbered", 500, "signal", 9, env=agent(port, 1), status=-9)
    eventually(lambda: site.query("SELECT state FROM processes WHERE rank = 1") == [("lost",)])
    assert_numbered_once(site, 500, "rank = 1")
    assert sibling.poll() is None


def test_the_next_agent_ships_leftovers_but_only_to_their_own_collector(site, script):
    port, elsewhere = site.reserve_port(), site.reserve_port()
    site.call(script, "numbered", 500, env=agent(port, 1))
    site.call(script, "numbered", 500, "signal", 9, env=agent(elsewhere, 2), status=-9)
    site.serve(port)
    site.call(script, "range", "0", env=agent(port, 0))
    assert site.query("SELECT rank, state FROM processes ORDER BY ALL") == [(0, "exited"), (1, "exited")]

    assert (
        site.gputrace("recover", env={"GPUTRACE_COLLECTOR": f"127.0.0.1:{port}"}).stdout
        == "recovered 1 process of job job\n"
    )
    assert_numbered_once(site, 500, "rank = 1")
    assert_numbered_once(site, 500, "rank = 2")
    assert site.recover().stdout == "nothing to recover\n"


def test_recover_leaves_the_living_alone_and_keeps_what_it_cannot_send(site, script):
    port = site.reserve_port()
    living = site.start(script, "numbered", 10, "pause", 0, "signal", 9, env=agent(port))
    await_pause(living)
    assert "1 process still running" in site.recover().stdout
    finish(living, -9, "\n")

    refused = site.gputrace("recover", "--collector", f"127.0.0.1:{port}", status=1)
    assert "Connection refused" in refused.stderr
    site.recover()
    assert_numbered_once(site, 10)


def test_recovering_twice_doubles_nothing(site, script):
    site.call(script, "numbered", 30_000, "signal", 9, env=agent(site.reserve_port()), status=-9)
    for folder in (site.rings, site.spool):
        shutil.copytree(folder, folder.with_suffix(".copy"))
    site.recover()
    for folder in (site.rings, site.spool):
        shutil.copytree(folder.with_suffix(".copy"), folder, dirs_exist_ok=True)
    assert "recovered 1 process" in site.recover().stdout
    assert_numbered_once(site, 30_000)


def test_an_aggregator_that_starts_late_gets_everything(site, script):
    port = site.reserve_port()
    rank = site.start(script, "numbered", 50_000, "pause", 0, "numbered", 1000, env=agent(port))
    await_pause(rank)
    site.serve(port)
    eventually(lambda: site.value("SELECT count(*) FROM ranges") == 50_000)
    finish(rank, stdin="\n")
    assert_numbered_once(site, 51_000)


def test_an_aggregator_that_is_killed_again_and_again_loses_and_doubles_nothing(site, script):
    port, moments = site.reserve_port(), random.Random(2)
    server = site.serve(port)
    ranks = [site.start(script, "numbered", 400_000, "pause", 0, env=agent(port, rank)) for rank in range(2)]
    staging = site.store / "_gputrace" / "staging" / "job"
    for kill in range(4):
        if kill % 2 == 0:
            # Aims at the middle of a commit.
            deadline = time.monotonic() + 10
            while not (staging.exists() and os.listdir(staging)) and time.monotonic() < deadline:
                pass
        else:
            time.sleep(moments.uniform(0.5, 3.5))
        server.kill()
        finish(server, -9)
        server = site.serve(port)
    for rank in ranks:
        finish(rank, stdin="\n")
    stop(server)
    site.recover()
    for rank in range(2):
        assert_numbered_once(site, 400_000, f"rank = {rank}")
    assert os.listdir(staging) == []


def test_sigterm_commits_what_has_arrived_and_merges_ranks_into_one_file(site, script):
    server = site.serve()
    server.send_signal(signal.SIGSTOP)
    ranks = [site.start(script, "range", "0", "pause", 0, env=agent(server.port, rank)) for rank in (2, 0, 1)]
    eventually(lambda: len(list(site.spool.glob("*/*/1"))) == 3)
    server.send_signal(signal.SIGCONT)
    time.sleep(1.5)
    stop(server)
    first_file = min((site.store / "processes" / "job=job").rglob("*.parquet"), key=lambda path: path.name)
    assert site.query(f"SELECT rank FROM '{first_file}'") == [(0,), (1,), (2,)]
    assert all(rank.poll() is None for rank in ranks)


def test_a_store_that_fails_holds_batches_back_until_it_works(site, script):
    server = site.serve()
    obstacle = site.store / "ranges" / "job=job"
    obstacle.write_text("")
    site.call(script, "numbered", 100, env=agent(server.port))
    assert "held back until the store works" in server.stderr.readline()
    assert site.leftovers() != []
    obstacle.unlink()
    site.recover()
    assert_numbered_once(site, 100)


def test_a_store_that_is_deleted_under_its_server_starts_afresh(site, script):
    port = site.serve().port
    for _ in range(2):
        shutil.rmtree(site.store)
        site.call(script, "numbered", 100, env=agent(port))
    assert_numbered_once(site, 100)
    assert [job["attempt"] for job in site.jobs()] == [0]


def test_a_damaged_spool_file_is_counted_as_lost(site, script):
    site.call(script, "numbered", 100_000, env=agent(site.reserve_port()))
    [second] = site.spool.glob("*/*/2")
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    site.recover()
    stored = site.value("SELECT count(*) FROM ranges")
    # The batch may have held a heartbeat too.
    assert (
        0 < 100_000 - stored <= site.value("SELECT sum(count) FROM gaps WHERE source = 'delivery'") < 100_005 - stored
    )


def test_a_ring_that_is_gone_is_reported(site, script):
    rank = site.start(script, "range", "0", "pause", 0, "signal", 9, env=agent(site.reserve_port()))
    eventually(lambda: list(site.spool.glob("*/*/1")))
    finish(rank, -9, "\n")
    shutil.rmtree(site.rings)
    site.recover()
    assert site.query("SELECT rank, state FROM processes") == [(0, "lost")]
    assert site.query("SELECT source, reason, count FROM gaps") == [("ring", "dropped", None)]


def test_leftovers_are_private_and_expire(site, script):
    site.call(script, "range", "0", env=agent(site.reserve_port()))
    [old] = site.leftovers()
    assert old.parent.stat().st_mode & 0o777 == 0o700
    for path in (old, old.parent / "tidied"):
        os.utime(path, (time.time() - 8 * 24 * 3600,) * 2)
    site.call(script, "range", "0", env=agent(site.reserve_port()))
    assert len(site.leftovers()) == 1
    assert not old.exists()


def test_a_spool_folder_that_others_can_write_is_not_used(site, script):
    planted = site.spool / f"gputrace-{os.geteuid()}"
    planted.mkdir(parents=True)
    planted.chmod(0o777)
    site.run(script, "range", "0")
    assert list(planted.iterdir()) == []
    assert site.query("SELECT source, reason FROM gaps") == [("spool", "unavailable")]
    assert site.value("SELECT count(*) FROM ranges") == 1


def test_the_default_folders_work(site, script):
    site.run(script, "numbered", 10, "signal", 9, env={"GPUTRACE_SPOOL": None, "GPUTRACE_RINGS": None}, status=-9)
    assert_numbered_once(site, 10)
