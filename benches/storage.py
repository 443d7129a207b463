"""Benchmarks of the store's log and of compaction."""

import json
from collections.abc import Iterator
from pathlib import Path

from answers import GPUTRACE, measure
from figure import BUILD, Figure
from rig import count_rows


def long_job(folder: Path) -> Iterator[Figure]:
    seconds = float(measure(BUILD / "gputrace-long-job", folder / "long-job")[2])
    log = folder / "long-job" / "_gputrace" / "commits" / "long"
    yield Figure("Opening an hour of 10,000 ranks", seconds, "s", at_most=1)
    yield Figure("  a commit record", max(log.glob("*.json")).stat().st_size / 1024, "KiB")
    yield Figure("  the whole log", sum(path.stat().st_size for path in log.rglob("*.json")) / (1 << 20), "MiB")


def compaction(folder: Path) -> Iterator[Figure]:
    store = folder / "compacted"
    measure(BUILD / "gputrace-simulator", "large", store)
    before, files = measure(GPUTRACE, "report", store, "--json")[2], len(list(store.rglob("*.parquet")))
    rows = count_rows(store.glob("*/job=large/**/*.parquet"))
    seconds, mib, _ = measure(GPUTRACE, "compact", store, "--running")
    yield Figure("Compacting 1,024 ranks and 1,000 steps", rows / seconds / 1e6, "M rows/s")
    yield Figure("  peak memory", mib, "MiB", at_most=512)
    yield Figure("  files before", files, "")
    yield Figure("  files after", len(list(store.rglob("*.parquet"))), "", at_most=files / 4)
    seconds, mib, after = measure(GPUTRACE, "report", store, "--json")
    yield Figure("  the report afterwards", seconds, "s", at_most=10)
    yield Figure("  its peak memory", mib, "MiB", at_most=1024)
    culprits = [{rank for found in json.loads(text)["findings"] for rank in found["ranks"]} for text in (before, after)]
    yield Figure("  culprits that changed", len(culprits[0] ^ culprits[1]), "", at_most=0)


BENCHMARKS = (long_job, compaction)
