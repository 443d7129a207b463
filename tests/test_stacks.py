"""Python's stacks, read with the GIL held elsewhere, against what each version says of itself. And native ones."""

import json
import sys

import pytest
from harness import GPUTRACE, PROGRAMS, eventually, finish, lines_with


@pytest.fixture
def job(build):
    return [PROGRAMS / "stacks.py", build("programs/mark.c", "-shared", "-fPIC")]


def stalled(site, *command):
    """What the program printed. Its store has samples by the time that this returns."""
    run = site.start(
        GPUTRACE, "run", "--store", site.store, "--", *command, env={"GPUTRACE_STALL": "0.7s", "GPUTRACE_RANK": 0}
    )
    printed = run.stdout.readline()
    eventually(lambda: site.query("SELECT * FROM samples"))
    report = site.report()
    finish(run, stdin="\n")
    return json.loads(printed), report


def test_every_threads_stack_is_pythons_own(site, python, job):
    expected, report = stalled(site, python, *job, "stall")
    first = "(SELECT * FROM samples WHERE language = 'python' AND time_ns = (SELECT min(time_ns) FROM samples))"
    frames = "list([function, file, line::TEXT] ORDER BY depth)"
    found = site.query(f"SELECT {frames} FROM {first} JOIN stacks USING (stack) GROUP BY is_main ORDER BY NOT is_main")
    assert [stack for (stack,) in found] == [[[str(part) for part in frame] for frame in stack] for stack in expected]
    # A later sample may catch it running, on its way out.
    main = "FROM samples WHERE is_main AND time_ns = (SELECT min(time_ns) FROM samples)"
    is_pid = "thread = (SELECT pid FROM processes)"
    assert site.query(f"SELECT DISTINCT reason, flags, {is_pid} {main}") == [("stall", 0, True)]
    assert f"Rank 0 is at stacks.py:{expected[0][0][2]} in stop." in report["verdict"]


def test_stacks_are_taken_on_request_while_threads_and_code_come_and_go(site, python, job):
    site.run(python, *job, "busy")
    assert site.value("SELECT count(DISTINCT time_ns) FROM samples WHERE reason = 'request' AND is_main") > 5
    assert site.value("SELECT count(*) FROM stacks WHERE function = 'churn'") > 0
    # A busy machine may not run a thread while it is being sampled.
    assert site.query("SELECT * FROM gaps WHERE detail NOT LIKE '% native stack, since %'") == []


def test_a_deep_stack_is_cut_and_flagged(site, job):
    stalled(site, sys.executable, *job, "too_deep")
    assert site.query("SELECT DISTINCT flags FROM samples WHERE language = 'python'") == [(64,)]
    assert site.query("SELECT count(*), arg_min(function, depth) FROM stacks WHERE language = 'python'") == [
        (256, "stop")
    ]


def test_an_unknown_python_is_a_gap_and_any_other_program_has_no_python_stack(site, build, script):
    (site.folder / "future.c").write_text(
        "char _PyRuntime[64], PyCode_Type[64], Py_IsInitialized, PyGILState_GetThisThreadState;"
        'const char *Py_GetVersion(void) { return "3.99.0 (main)"; }'
    )
    future = build(site.folder / "future.c", "-shared", "-fPIC")
    for preload in (None, future):
        site.run(script, "mark", "gputrace.stacks", "sleep", 200, env={"LD_PRELOAD": preload})
    assert site.query("SELECT DISTINCT language FROM samples") == [("native",)]
    assert site.value("SELECT detail FROM gaps").startswith("Python 3.99.0 is not among")


def test_each_python_gives_an_allocation_its_own_line(site, python, driver):
    site.run(python, PROGRAMS / "allocates.py", env={**driver, "GPUTRACE_RECORD": "+stacks"})
    frames = """
        SELECT list((function, line) ORDER BY depth)
        FROM memory JOIN stacks USING (process, stack) GROUP BY bytes ORDER BY bytes"""
    [inner], callers = lines_with("allocates.py", "cuMemAlloc"), lines_with("allocates.py", "# calls")
    assert site.query(frames) == [([("allocate", inner), ("<module>", line)],) for line in callers]


@pytest.mark.parametrize("frame_pointers", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
def test_native_stacks_of_blocked_and_running_threads(site, build, frame_pointers):
    _, report = stalled(site, build("programs/threads.c", frame_pointers))
    own = """
        SELECT list(function ORDER BY depth) FILTER (file LIKE '%/threads' AND function != '_start'), flags
        FROM samples JOIN stacks USING (process, stack) WHERE samples.time_ns = (SELECT min(time_ns) FROM samples)
        GROUP BY thread, flags ORDER BY 1"""
    # Where the host does not let a process sample itself, it has to say so.
    is_refused = site.value("SELECT count(*) FROM gaps WHERE detail LIKE 'Running threads have no native stack%'")
    spinning = [(["spin", "spins"], 0)] * (not is_refused)
    assert site.query(own) == [(["lock", "locks"], 0), (["read_input", "main"], 0), *spinning]
    assert " in read_input." in report["verdict"]
