"""Shows, with DuckDB, what each rank's steps were spent on.

python examples/where_time_goes.py STORE JOB
"""

import argparse
from pathlib import Path

import duckdb

QUERY = """
WITH spans AS (
    SELECT job, process, step, 'step' AS kind, duration_ns FROM steps
    UNION ALL SELECT job, process, step, kind, duration_ns FROM ranges
    UNION ALL SELECT job, process, step, 'collective', duration_ns FROM collectives
    UNION ALL SELECT job, process, step, 'kernel', duration_ns FROM kernels
)
SELECT attempt, rank,
    count(*) FILTER (kind = 'step') AS steps,
    round(sum(duration_ns) FILTER (kind = 'step') / 1e6, 1) AS total_ms,
    round(sum(duration_ns) FILTER (kind = 'data') / 1e6, 1) AS data_ms,
    round(sum(duration_ns) FILTER (kind = 'collective') / 1e6, 1) AS collective_ms,
    round(sum(duration_ns) FILTER (kind = 'optimizer') / 1e6, 1) AS optimizer_ms,
    count(*) FILTER (kind = 'kernel') AS kernels
FROM spans JOIN processes USING (job, process)
WHERE job = $job AND (process, step) IN (SELECT process, step FROM steps)
GROUP BY ALL ORDER BY ALL
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("job")
    arguments = parser.parse_args()

    database = duckdb.connect()
    database.execute((arguments.store / "views.sql").read_text())
    database.sql(QUERY, params={"job": arguments.job}).show()


if __name__ == "__main__":
    main()
