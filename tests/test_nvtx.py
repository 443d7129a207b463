import sys
import time

from harness import agent


def test_every_form_is_recorded(site, build):
    program = build("programs/nvtx_forms.c")
    before = time.time_ns()
    assert site.run(program).stdout == site.call(program).stdout

    assert site.query("SELECT kind, domain, name FROM ranges ORDER BY start_ns") == [
        ("mark", None, "mark a"),
        ("mark", None, "mark w 🚀"),
        ("mark", None, "mark ex"),
        ("mark", None, ""),
        ("mark", "wíde", "registered w"),
        ("user", None, "outer"),
        ("user", None, "middle"),
        ("user", None, "inner"),
        ("user", "io", "registered"),
        ("user", None, "start a"),
        ("user", None, "start w"),
        ("user", None, "ended elsewhere"),
        ("user", "io", "start in io"),
    ]
    by_end = [name for (name,) in site.query("SELECT name FROM ranges ORDER BY start_ns + duration_ns")]
    assert by_end[5:] == [
        "inner",
        "middle",
        "outer",
        "registered",
        "start a",
        "start w",
        "start in io",
        "ended elsewhere",
    ]
    assert site.query("SELECT DISTINCT thread FROM ranges") == site.query("SELECT pid FROM processes")
    assert before < site.value("SELECT min(start_ns) FROM ranges") < time.time_ns()
    assert site.query("SELECT source, count, detail LIKE '%never popped%' FROM gaps") == [("nvtx", 1, True)]


def test_times_agree_with_the_wall_clock(site):
    program = """
import nvtx, time
for _ in range(4):
    before = time.time_ns()
    with nvtx.annotate("nap"):
        inside = time.time_ns()
        time.sleep(0.7)
        leaving = time.time_ns()
    print(before, inside, leaving, time.time_ns())
"""
    seen = [map(int, line.split()) for line in site.run(sys.executable, "-c", program).stdout.splitlines()]
    stored = site.query("SELECT start_ns, start_ns + duration_ns FROM ranges ORDER BY ALL")
    slack = 100_000
    for (before, inside, leaving, after), (start, end) in zip(seen, stored, strict=True):
        assert before - slack < start < inside + slack
        assert leaving - slack < end < after + slack


def test_odd_names_stay_text(site, script):
    names = ["'; DROP TABLE ranges; --", "\x1b[2J\n", "é" * 3000, "bad \udcff byte"]
    site.run(script, *[word for name in names for word in ("range", name)])
    assert site.query("SELECT name, flags FROM ranges ORDER BY start_ns") == [
        (names[0], 0),
        (names[1], 0),
        ("é" * 2048, 8),
        ("bad \ufffd byte", 0),
    ]


def test_names_stay_whole_once_the_name_table_is_full(site, script):
    long = "x" * 1000
    site.run(script, "numbered", 20_000, "range", long, "push", long + "y", "range", "short")
    assert site.value("SELECT count(DISTINCT name) FROM ranges") == 20_002
    assert site.query(f"SELECT flags FROM ranges WHERE name = '{long}'") == [(0,)]
    assert site.query("SELECT DISTINCT name, flags FROM pending WHERE name LIKE 'x%'") == [("x" * 80, 8)]
    assert site.value("SELECT sum(count) FROM summaries") == 20_002


def test_ranges_that_never_end_do_not_crowd_out_the_rest(site, script):
    site.run(script, "leak", 5000, "sleep", 3000, "numbered", 1000)
    assert site.value("SELECT count(*) FROM ranges") == 1000
    still_open = site.value("SELECT open FROM heartbeats ORDER BY time_ns DESC LIMIT 1")
    assert still_open + site.value("SELECT sum(count) FROM gaps") == 5000
    assert site.value("SELECT max(n) FROM (SELECT count(*) AS n FROM pending GROUP BY time_ns)") == 128


def test_deep_stacks_nest_and_pushes_with_no_pop_are_counted(site, script):
    nested = [word for _ in range(2) for word in [*(word for at in range(20) for word in ("push", at)), "pop", 20]]
    site.run(script, *nested, *["push", "leak"] * 1500, "range", "last")
    names = [name for (name,) in site.query("SELECT name FROM ranges ORDER BY start_ns + duration_ns")]
    assert names == [str(at) for at in reversed(range(20))] * 2 + ["last"]
    still_open = site.value("SELECT open FROM heartbeats ORDER BY time_ns DESC LIMIT 1")
    assert 0 < site.value("SELECT sum(count) FROM gaps") == 1500 - still_open


def test_summary_windows_close_at_a_step_and_add_up(site, script):
    site.run(script, "steps", 58)
    windows = site.query(
        "SELECT start_ns, duration_ns, first_step, last_step, count FROM summaries WHERE name = 'work'"
    )
    (start, duration, first, last, count), later = min(windows), sorted(windows)[1:]
    assert 5e9 <= duration < 10e9
    assert (first, count, later[0][0], later[0][2]) == (0, last + 1, start + duration, last + 1)
    assert site.value(f"SELECT start_ns + duration_ns FROM steps WHERE step = {last}") == start + duration
    assert sum(window[4] for window in windows) == 58
    assert site.value("SELECT count(*) FROM heartbeats") >= 3


def test_another_nvtx_tool_is_left_in_place(site):
    environment = agent(site.reserve_port(), NVTX_INJECTION64_PATH="/opt/other.so")
    assert site.call("printenv", "NVTX_INJECTION64_PATH", env=environment).stdout == "/opt/other.so\n"
