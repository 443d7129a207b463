"""DuckDB, Polars and Spark on one store."""

import ast
import json
import subprocess
import sys
from collections import Counter

import duckdb
import polars
import pytest
from harness import PROGRAMS, ROOT, agent, eventually, finish, stop
from toolchain import APART, CUDA, TESTS
from traces import data_parallel

pytestmark = pytest.mark.conda

# Each looks like a number, a date or a truth value to some reader.
JOBS = ["007", "7", "1e3", "2026-01-02", "1d", "true"]
SETTINGS = """
spark.master local[2]
spark.driver.bindAddress 127.0.0.1
spark.driver.host 127.0.0.1
spark.driver.extraJavaOptions -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
spark.ui.enabled false
spark.sql.shuffle.partitions 1
spark.sql.codegen.wholeStage false
"""


def fill(site, with_cupti, standin, mark):
    """Rows in every table, under the names of JOBS."""
    data_parallel(site.folder / "slow", lambda rank, step: 20_000 if rank == 2 else 10_000)
    site.load("--job", "007", site.folder / "slow")
    (site.folder / "empty.cu").write_text("__global__ void empty() {}")
    subprocess.run([CUDA / "bin" / "nvcc", "-cubin", "-arch=sm_90", "empty.cu"], cwd=site.folder, check=True)
    on_driver = {**with_cupti, "GPUTRACE_RECORD": "+code"}
    server = site.serve()
    jobs = [
        ("7", [TESTS / "cupti" / "job.py", "fields", standin], {"STANDIN": standin, "GPUTRACE_RECORD": "+kernels"}),
        ("7", [TESTS / "cupti" / "job.py", "disorder", standin], {"STANDIN": standin, "GPUTRACE_RECORD": "+kernels"}),
        ("1e3", [TESTS / "cuda" / "job.py", "run", "empty", "data:empty.cubin"], on_driver),
        ("1e3", [TESTS / "cuda" / "job.py", "wait", 2.5], on_driver),
        ("2026-01-02", [TESTS / "cuda" / "job.py", "memory"], on_driver),
        ("1d", [TESTS / "cuda" / "nccl_job.py", "hang", 0, 4], {}),
        ("true", [PROGRAMS / "stacks.py", mark, "stall"], {"GPUTRACE_STALL": "0.5s"}),
    ]
    running = [
        site.start(sys.executable, *command, env=agent(server.port, GPUTRACE_JOB=job, **variables))
        for job, command, variables in jobs
    ]
    eventually(lambda: site.query("FROM samples") and site.query("FROM pending WHERE job = '1d'"), seconds=90)
    site.gputrace("capture", site.store, "--job", "1d", "--last", "1s")
    for process in running:
        finish(process, stdin="\n")
    stop(server)
    assert "compacted" in site.gputrace("compact", site.store, "--job", "1e3").stdout


def bag(rows):
    return Counter(json.dumps(row, sort_keys=True, default=str) for row in rows)


def by_duckdb(store, sql):
    with duckdb.connect() as database:
        database.execute((store / "views.sql").read_text())
        result = database.execute(sql)
        return [dict(zip([column[0] for column in result.description], row)) for row in result.fetchall()]


def example_query():
    module = ast.parse((ROOT / "examples" / "spark_slow_kernels.py").read_text())
    [query] = [node.value.value for node in module.body if isinstance(node, ast.Assign)]
    return query


def test_three_engines_read_the_same_rows_and_the_example_finds_the_slow_rank(site, with_cupti, standin_for, build):
    fill(site, with_cupti, standin_for("13.0"), build("programs/mark.c", "-shared", "-fPIC"))
    tables = [folder.parent.name for folder in site.store.glob("*/job=none")]
    (site.folder / "spark-defaults.conf").write_text(SETTINGS)
    [packages] = APART.glob("spark/lib/*/site-packages")
    variables = {
        "PYTHONPATH": f"{packages}:{ROOT / 'examples'}",
        "PYSPARK_PYTHON": sys.executable,
        "JAVA_HOME": APART / "java" / "lib" / "jvm",
        "SPARK_HOME": packages / "pyspark",
        "SPARK_CONF_DIR": site.folder,
        "SPARK_LOCAL_DIRS": site.folder,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
    }
    printed = site.call(sys.executable, PROGRAMS / "spark_rows.py", site.store, *tables, env=variables).stdout
    rows, shown = printed.split("\n", 1)
    by_spark = json.loads(rows)

    assert len(tables) >= 17
    for table in tables:
        expected = by_duckdb(site.store, f"FROM read_parquet('{site.store / table}/**/*.parquet')")
        assert expected or table == "findings", f"{table} is empty"
        assert bag(polars.scan_parquet(site.store / table).collect().to_dicts()) == bag(expected), table
        assert bag(by_spark[table]) == bag(expected), table
    assert {row["job"] for row in by_spark["processes"]} == set(JOBS)
    assert bag(by_spark["latest"]) == bag(by_duckdb(site.store, "FROM processes"))
    assert bag(by_spark["kernels of 007"]) == bag(row for row in by_spark["kernels"] if row["job"] == "007")
    assert by_spark["samples of 007"] == []

    assert by_spark["slow"] == by_duckdb(site.store, example_query())
    [slow] = by_spark["slow"]
    assert [slow[name] for name in ("job", "rank", "name", "ratio", "lost_ms")] == ["007", 2, "gemm", 2.0, 200.0]
    assert "|007|" in shown
