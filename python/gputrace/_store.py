"""Where a store's files are, in a folder or on S3. Nothing here lists a folder of several jobs."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path
from typing import Any

JOB_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
# It holds each table's file with no rows.
NO_JOB = "none"


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module}: pip install {module}") from error


class Store:
    def __init__(self, location: str | os.PathLike[str], job: str | None) -> None:
        self.root, self.job, self.s3 = os.fspath(location), job, None
        if self.root.startswith("s3://"):
            self.root = self.root.rstrip("/")
            endpoint = os.environ.get("AWS_ENDPOINT")
            # With a cache of listings, a running job would seem to stand still.
            options = {"use_listings_cache": False, "skip_instance_cache": True, "endpoint_url": endpoint}
            self.s3 = require("s3fs").S3FileSystem(**options)
        elif "://" in self.root:
            raise ValueError(f"{self.root!r} is neither a folder nor an s3:// URL")
        else:
            self.root = os.path.abspath(os.path.expanduser(self.root))
        if job is not None and (not JOB_NAME.fullmatch(job) or job.lower() in (NO_JOB, "null")):
            raise ValueError(f"{job!r} is not a job name")
        views = f"{self.root}/views.sql"
        try:
            text = self.s3.cat_file(views) if self.s3 else Path(views).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{self.root!r} is not a store: it has no views.sql") from None
        # Only the names are taken: the file is not run, and its paths are stale once the store has moved.
        self.tables = [name.decode() for name in re.findall(rb"^CREATE OR REPLACE VIEW (\w+) ", text, re.MULTILINE)]
        if job is not None and not self.has(f"processes/job={job}"):
            raise LookupError(f"{self.root!r} has no job {job}")

    def has(self, folder: str) -> bool:
        path = f"{self.root}/{folder}"
        return bool(self.s3.exists(path)) if self.s3 else os.path.isdir(path)

    def folder(self, table: str) -> str:
        """The one that has the table's files: of all jobs, or of the one that was named."""
        if table not in self.tables:
            raise LookupError(f"there is no table {table!r}; there are {', '.join(sorted(self.tables))}")
        if self.job is None:
            return f"{self.root}/{table}"
        return f"{self.root}/{table}/job={self.job if self.has(f'{table}/job={self.job}') else NO_JOB}"
