"""A store's tables in DuckDB and Polars, with the rows that its `views.sql` gives."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from ._store import Store, require

if TYPE_CHECKING:
    import duckdb
    import polars

# In these, a peer may be known only by its place in a group.
WITH_PEERS = ("collectives", "pending")
GROUP_PEER = r'"group_peer":(\d+)'


def _files(store: Store, table: str) -> str:
    """What follows FROM."""
    folder = re.sub(r"[*?[]", r"[\g<0>]", store.folder(table)).replace("'", "''")
    files = f"'{folder}/**/*.parquet'"
    if "=" not in store.root:
        return f"read_parquet({files}, hive_types = {{'job': VARCHAR, 'date': DATE, 'hour': BIGINT}})"
    # DuckDB would take a folder such as `step=5` above the store for a partition, and overwrite that column.
    job, date, hour = (
        f"regexp_extract(filename, 'job=([^/]*)/date=([^/]*)/hour=([^/]*)/[^/]*$', {at})" for at in (1, 2, 3)
    )
    return (
        f"(SELECT * EXCLUDE (filename), {date}::DATE AS date, {hour}::BIGINT AS hour, {job} AS job "
        f"FROM read_parquet({files}, hive_partitioning = false, filename = true))"
    )


def _view(store: Store, table: str) -> str:
    if table == "processes":
        latest = "row_number() OVER (PARTITION BY job, process ORDER BY revision DESC, time_ns DESC) = 1"
        return f"SELECT * FROM {_files(store, table)} QUALIFY {latest}"
    columns = "CASE WHEN p.process IS NULL THEN t.rank ELSE p.rank END AS rank"
    joins = "LEFT JOIN processes p ON p.job = t.job AND p.process = t.process"
    if table in WITH_PEERS:
        columns += ", coalesce(t.peer, g.rank) AS peer"
        joins += f"""
            LEFT JOIN (SELECT job, attempt, comm, group_rank, min(rank) AS rank FROM groups GROUP BY ALL) g
            ON g.job = t.job AND g.attempt = t.attempt AND g.comm = t.comm
            AND g.group_rank = TRY_CAST(regexp_extract(t.attrs, '{GROUP_PEER}', 1) AS INTEGER)"""
    return f"SELECT t.* REPLACE ({columns}) FROM {_files(store, table)} t {joins}"


def connect(store: str | os.PathLike[str], job: str | None = None) -> duckdb.DuckDBPyConnection:
    """DuckDB, with a view of each table of a folder or an `s3://` URL. With a job, only its files are listed."""
    found = Store(store, job)
    database: duckdb.DuckDBPyConnection = require("duckdb").connect()
    if found.s3:
        database.register_filesystem(found.s3)
    for table in found.tables:
        database.execute(f'CREATE VIEW "{table}" AS {_view(found, table)}')
    return database


def _scan_files(store: Store, table: str) -> polars.LazyFrame:
    pl = require("polars")
    frame: polars.LazyFrame = pl.scan_parquet(f"{store.folder(table)}/", glob=False, hive_partitioning=True)
    return frame if store.job is None else frame.with_columns(job=pl.lit(store.job))


def _frame(store: Store, table: str) -> polars.LazyFrame:
    pl, key = require("polars"), ["job", "process"]
    processes = _scan_files(store, "processes").sort("revision", "time_ns").unique(key, keep="last")
    if table == "processes":
        return processes
    latest = processes.select(*key, _rank="rank", _is_known=pl.lit(True))
    frame = _scan_files(store, table).join(latest, on=key, how="left", maintain_order="left")
    frame = frame.with_columns(rank=pl.when("_is_known").then("_rank").otherwise("rank")).drop("_rank", "_is_known")
    if table not in WITH_PEERS:
        return frame
    key = ["job", "attempt", "comm", "group_rank"]
    members = _frame(store, "groups").group_by(key).agg(_peer=pl.min("rank"))
    frame = frame.with_columns(group_rank=pl.col("attrs").str.extract(GROUP_PEER).cast(pl.Int32, strict=False))
    frame = frame.join(members, on=key, how="left", maintain_order="left")
    return frame.with_columns(peer=pl.coalesce("peer", "_peer")).drop("_peer", "group_rank")


def scan(store: str | os.PathLike[str], table: str, job: str | None = None) -> polars.LazyFrame:
    """One table as a lazy Polars frame, with the rows of its view. With a job, only its files are listed."""
    return _frame(Store(store, job), table)
