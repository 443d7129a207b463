"""Every store in released/ opens, whole, and can be written to. None of them may ever be changed or removed.

Each is a folder as `gputrace serve` and `import` left it, with what it held by DuckDB's plain glob. The job `live` is
programs/any_vendor.py on NVIDIA's stand-ins, `killed` is in summary mode, and `imported` is generated and compacted.
"""

import json
import shutil
from pathlib import Path

import duckdb
import pytest
from harness import faults
from traces import data_parallel

RELEASED = Path(__file__).parent / "released"


def rows_by_table(store, tables):
    sql = "SELECT count(*) FROM read_parquet(?) WHERE job != 'later'"
    return {table: duckdb.execute(sql, [f"{store}/{table}/**/*.parquet"]).fetchall()[0][0] for table in tables}


def assert_whole(site, held):
    assert rows_by_table(site.store, held["rows"]) == held["rows"]
    assert {job["job"]: job["rows"] for job in site.jobs() if job["job"] != "later"} == held["jobs"]
    for job, found in held["faults"].items():
        assert faults(json.loads(site.gputrace("report", site.store, "--job", job, "--json").stdout)) == found


@pytest.mark.parametrize("version", ["0.1"])
def test_it_opens_and_takes_more(site, version):
    shutil.unpack_archive(RELEASED / f"{version}.tar.xz", site.folder)
    held = json.loads((RELEASED / f"{version}.json").read_text())
    assert_whole(site, held)
    site.gputrace("export", site.store, "--job", "live", "--output", "live.json")
    assert json.loads(site.gputrace("nodes", site.store, "--json").stdout)[0]["node"] == "gpu01"

    site.load("--job", "later", data_parallel(site.folder / "later", lambda rank, step: 10_000))
    site.gputrace("compact", site.store, "--running")
    assert_whole(site, held)
    assert site.value("SELECT count(*) FROM steps WHERE job = 'later'") == 80
