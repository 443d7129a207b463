"""`gputrace.connect` and `gputrace.scan`, and every query of docs/cookbook.md."""

import re
import shutil
import sys

import polars
import pytest
from harness import GPUTRACE, ROOT, agent, eventually, finish, lines_with, query
from toolchain import TESTS
from traces import data_parallel, event, kernel

sys.path.insert(0, str(ROOT / "python"))
import gputrace

AILING = TESTS / "cuda" / "ailing.py"
[ABSENT], [WAITING] = (lines_with(AILING, text) for text in ("# never arrives", "# waits"))
WAITS = {"busy": 1, "communication": 0.375, "compute": 0.625}
IS_LATE = {"busy": 1, "communication": 0.0625, "compute": 0.9375}
# By question: the job, and the rows.
ANSWERS = {
    1: ("ailing", [(3, None, str(AILING), ABSENT), *[(rank, "all_reduce", str(AILING), WAITING) for rank in range(3)]]),
    2: ("ailing", [(3, "gpu3", 9, None)]),
    3: ("tuesday", [("gpu01", 320 / 220), ("gpu00", 1), ("gpu02", 1), ("gpu03", 1)]),
    4: ("tuesday", [(1, 10, 10 * 4 * 0.009 / 3600), (3, 10, 10 * 4 * 0.002 / 3600)]),
    5: ("tuesday", [(1, 20, 320, 20), (0, 20, 220, 120), (2, 20, 220, 120), (3, 60, 260, 120)]),
    6: ("tuesday", [(10, 11, 21)]),
    7: ("ailing", [("api", "paused", 1, 0)]),
    8: ("tuesday", [(rank, *share) for rank in range(4) for share in (IS_LATE if rank == 1 else WAITS).items()]),
    9: ("ailing", [(2, "cuda", "history", 1 << 20)]),
    10: ("ailing", [("gpu2", "mlx5_0:1", 100_000)]),
    11: ("tuesday", [(2, "gc", 60)]),
    12: ("ailing", [("prefill", 8, 4096)]),
    13: ("tuesday", [("expert", 3, 2), ("gemm", 1, 300 / 225)]),
    14: (None, [("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 1, 4.75), ("gemm", 10, 11.25)]),
    15: (None, [("GPU-02020202-0202-0202-0202-020202020202", 2)]),
}


def import_two_days(site):
    """On Tuesday rank 1's device is half as fast from step 10, rank 2 collects garbage and rank 3 has more work."""

    def add(rank, step, events):
        start_us, blocks = events[-2]["ts"], 3 if rank == 3 else 1
        events.append(kernel("expert", start_us, 1000 * blocks, 8, grid=[blocks, 1, 1]))
        events += [event("user_annotation", "Python GC", start_us, 3000)] * (rank == 2)

    site.load(data_parallel(site.folder / "monday", lambda *_: 10_000))
    slowed = data_parallel(site.folder / "tuesday", lambda rank, step: 10_000 << (rank == 1 and step >= 10), change=add)
    site.load(slowed)


def about(value):
    return pytest.approx(value, rel=1e-3) if isinstance(value, (int, float)) else value


def test_each_query_of_the_cookbook_gives_the_known_answer(site, driver):
    settings = {**driver, "GPUTRACE_STALL": "1s", "GPUTRACE_RECORD": "-kernels,-calls"}
    run = [GPUTRACE, "run", "--store", site.store, "--job"]
    import_two_days(site)
    ailing = site.start(*run, "ailing", sys.executable, AILING, env=settings)
    hot = {**settings, "STANDIN_UUIDS": 2, "STANDIN_THROTTLE": 0x24}
    site.call(*run, "earlier", sys.executable, TESTS / "cuda" / "job.py", "wait", 1.5, env=hot)
    stopped = f"SELECT DISTINCT rank FROM stacks WHERE depth = 0 AND line IN ({ABSENT}, {WAITING})"
    eventually(lambda: len(site.query(stopped)) == 4, seconds=90)
    finish(ailing, stdin="\n")

    introduction, *questions = re.split(r"^## ", (ROOT / "docs" / "cookbook.md").read_text(), flags=re.MULTILINE)
    [setup] = re.findall(r"```python\n(.*?)```", introduction, re.DOTALL)
    assert [int(question.split(".")[0]) for question in questions] == list(ANSWERS)
    for question, (job, rows) in zip(questions, ANSWERS.values()):
        [sql], [program] = (re.findall(rf"```{kind}\n(.*?)```", question, re.DOTALL) for kind in ("sql", "python"))
        names, expected = {"store": site.store, "job": job}, [tuple(map(about, row)) for row in rows]
        exec(setup + program, names)
        assert names["database"].sql(sql).fetchall() == expected, question
        assert names["frame"].collect().rows() == expected, question


def same_rows(store, job, tables):
    """Each table's rows, which DuckDB and Polars must agree on."""
    database = gputrace.connect(store, job)
    for table in tables:
        frame, view = gputrace.scan(store, table, job).collect(), database.table(table)
        assert sorted(frame.columns) == sorted(view.columns)
        rows = sorted(view.fetchall(), key=repr)
        assert sorted(frame.select(view.columns).rows(), key=repr) == rows, table
        yield table, rows


def test_the_views_are_those_of_the_store_with_ranks_and_peers_resolved(site):
    program = f"""
import sys
sys.path.insert(0, {str(TESTS / "cuda")!r})
from plugin import Comm
rank = int(sys.argv[1])
Comm(1, 4, rank + 2)
pair = Comm(2, 2, rank)
pair.run(pair.pairwise("Recv" if rank else "Send", 10, 1 - rank), 1)
"""
    port = site.serve().port
    for rank in (0, 1):
        site.call(sys.executable, "-c", program, rank, env=agent(port, rank + 2, GPUTRACE_JOB="007"))
    # As if these rows had been sent before their ranks were known.
    for path in site.store.glob("groups/job=007/*/*/*.parquet"):
        polars.read_parquet(path).with_columns(rank=polars.lit(None, polars.Int32)).write_parquet(path)
    site.load(data_parallel(site.folder / "other", lambda *_: 100, ranks=2, steps=2))
    tables = sorted(re.findall(r"CREATE OR REPLACE VIEW (\w+)", (site.store / "views.sql").read_text()))
    assert len(tables) > 20
    assert gputrace.connect(site.store).sql("SHOW TABLES").fetchall() == [(name,) for name in tables]
    for job, where in [(None, ""), ("007", "WHERE job = '007'")]:
        for table, rows in same_rows(site.store, job, tables):
            assert rows == sorted(site.query(f"SELECT * FROM {table} {where}"), key=repr), table
    peers = "SELECT job, rank, peer FROM collectives ORDER BY rank"
    assert gputrace.connect(site.store, "007").sql(peers).fetchall() == [("007", 2, 3), ("007", 3, 2)]


@pytest.mark.parametrize("folder", ['it\'s a "store"; --', "runs [1]*?", "step=5/rank=9"])
def test_a_path_stays_text_and_a_moved_store_is_read(site, folder):
    site.load(data_parallel(site.folder / "day", lambda *_: 100, ranks=2, steps=2))
    expected = sorted(query(site.store, "SELECT * FROM steps"), key=repr)
    moved = shutil.move(site.store, site.folder / "far" / folder)
    for job in (None, "day"):
        assert dict(same_rows(moved, job, ["steps", "gaps"])) == {"steps": expected, "gaps": []}


def test_naming_a_job_touches_no_other_jobs_files(site):
    import_two_days(site)
    for path in site.store.glob("*/job=monday/*/*/*.parquet"):
        path.write_text("damaged")
    assert [len(rows) for _, rows in same_rows(site.store, "tuesday", ["steps", "processes", "metrics"])] == [80, 4, 0]
    files = gputrace.connect(site.store, "tuesday").sql("SELECT sql FROM duckdb_views() WHERE NOT internal").fetchall()
    globs = {glob for (sql,) in files for glob in re.findall(r"'[^']*/([^/']*)/\*\*/\*\.parquet'", sql)}
    assert globs == {"job=tuesday", "job=none"}


def test_what_is_not_there_is_named(site):
    site.load(data_parallel(site.folder / "day", lambda *_: 100, ranks=2, steps=2))
    for arguments, error, message in [
        ((site.folder, "steps"), FileNotFoundError, "is not a store"),
        (("http://127.0.0.1:1", "steps"), ValueError, "neither a folder nor"),
        ((site.store, "../steps"), LookupError, "there is no table '../steps'; there are calls, "),
        ((site.store, "steps", "night"), LookupError, "has no job night"),
        *[((site.store, "steps", job), ValueError, "is not a job name") for job in ["*", "day' --", "../x", "none"]],
    ]:
        with pytest.raises(error, match=message):
            gputrace.scan(*arguments)
    bare = site.call(sys.executable, "-S", "-c", f"import gputrace; gputrace.connect({str(site.store)!r})", status=1)
    assert bare.stderr.endswith("this needs duckdb: pip install duckdb\n")


@pytest.mark.conda
def test_a_store_on_s3_is_read_and_naming_a_job_lists_only_its_keys(site, bucket):
    folder = site.folder / "local"
    for job, steps in [("day", 2), ("night", 3)]:
        site.gputrace("import", "--store", folder, data_parallel(site.folder / job, lambda *_: 100, steps=steps))
    program = """
import logging, sys, gputrace, s3fs
folder, store = sys.argv[1:]
s3fs.S3FileSystem().put(f"{folder}/", store, recursive=True)
def show(job):
    for table in ("steps", "metrics"):
        rows = gputrace.connect(store, job).table(table).fetchall()
        print(len(rows), gputrace.scan(store, table, job).collect().height)
show(None)
logging.basicConfig()
logging.getLogger("s3fs").setLevel("DEBUG")
show("day")
"""
    own_server = {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    result = site.call(sys.executable, "-c", program, folder, site.store, env=own_server)
    assert result.stdout.splitlines() == ["20 20", "0 0", "8 8", "0 0"]
    assert "steps/job=day" in result.stderr
    assert "night" not in result.stderr
