"""Runs the real binaries in a folder of their own, and queries what they stored."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import duckdb

ROOT = Path(__file__).parent.parent
BUILD = Path(os.environ.get("GPUTRACE_TEST_BUILD", ROOT / "target" / "tested")).resolve()
GPUTRACE = BUILD / "gputrace"
LIBRARY = BUILD / "libgputrace.so"
PROGRAMS = ROOT / "tests" / "programs"


def eventually(condition, seconds=30):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        # Asking costs as much of the processor as what is waited for.
        time.sleep(min(0.05 + waited / 4, 0.6))
    return result


def query(store, sql):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        # Making all the views takes twice as long as the rest.
        for view in re.split("(?=CREATE OR REPLACE VIEW)", (Path(store) / "views.sql").read_text())[1:]:
            if view.split()[4] in f"processes groups {sql}":
                database.execute(view)
        return database.execute(sql).fetchall()


class Site:
    """One test's store, spool and rings, and the processes that it started."""

    def __init__(self, folder):
        self.folder = folder
        self.store = folder / "store"
        self.spool = folder / "spool"
        self.rings = folder / "rings"
        self.processes = []
        self.sockets = []
        # Not inherited: the tests may themselves run under a scheduler, or on a host with GPUs.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONPATH": str(ROOT / "python"),
            "GPUTRACE_SPOOL": str(self.spool),
            "GPUTRACE_RINGS": str(self.rings),
        }

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
        for held in self.sockets:
            held.close()

    def start(self, *command, env=None, **options):
        environment = {**self.environment, **(env or {})}
        process = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in environment.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self.folder,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            **options,
        )
        self.processes.append(process)
        return process

    def call(self, *command, status=0, **options):
        return finish(self.start(*command, **options), status)

    def gputrace(self, *arguments, **options):
        return self.call(GPUTRACE, *arguments, **options)

    def run(self, *command, job=None, **options):
        return self.gputrace("run", "--store", self.store, *(["--job", job] if job else []), "--", *command, **options)

    def serve(self, port=0, **options):
        server = self.start(GPUTRACE, "serve", "--store", self.store, "--listen", f"127.0.0.1:{port}", **options)
        line = server.stdout.readline()
        assert line.startswith("listening on 127.0.0.1:"), server.communicate()
        server.port = int(line.rsplit(":", 1)[1])
        return server

    def reserve_port(self, backlog=None):
        """A port that refuses connections until a server binds it, or with a backlog one that never reads."""
        held = socket.socket()
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        if backlog is not None:
            held.listen(backlog)
        self.sockets.append(held)
        return held.getsockname()[1]

    def recover(self, **options):
        return self.gputrace("recover", "--store", self.store, **options)

    def jobs(self):
        return json.loads(self.gputrace("jobs", self.store, "--json").stdout)

    def load(self, *paths, **options):
        return self.gputrace("import", "--store", self.store, *paths, **options)

    def report(self, *arguments):
        """As JSON. It also makes sure that the text can be written, and that each finding's query runs."""
        report = json.loads(self.gputrace("report", self.store, "--json", *arguments).stdout)
        text = self.gputrace("report", self.store, *arguments).stdout
        assert report["state"] == "running" or text.splitlines()[0] == report["verdict"]
        for finding in report["findings"]:
            assert query(self.store, finding["query"]) or not finding["ranks"], finding
        return report

    def objects(self, path, *options, status=0):
        return json.loads(self.gputrace("objects", path, "--json", *options, status=status).stdout)

    def query(self, sql):
        return query(self.store, sql)

    def value(self, sql):
        [(value,)] = self.query(sql)
        return value

    def leftovers(self):
        return [*self.rings.glob("*/*-*"), *self.spool.glob("*/*-*")]


def faults(report):
    """The culprits by kind, without the findings that a healthy job may have."""
    found = {}
    for finding in report["findings"]:
        if finding["kind"] not in ("incomplete", "idle", "late"):
            found[finding["kind"]] = sorted(found.get(finding["kind"], []) + finding["ranks"])
    return found


def agent(port, rank=0, **variables):
    """The variables that trace a process by hand."""
    collector = {"GPUTRACE_COLLECTOR": f"127.0.0.1:{port}", "GPUTRACE_JOB": "job", "GPUTRACE_RANK": rank}
    return {"LD_PRELOAD": LIBRARY, **collector, **variables}


def finish(process, status=0, stdin=""):
    stdout, stderr = process.communicate(stdin, timeout=240)
    assert process.returncode == status, f"{process.args}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def stop(server):
    server.terminate()
    return finish(server)


def proceed(process):
    process.stdin.write("\n")
    process.stdin.flush()


def await_pause(process):
    assert process.stdout.readline() == "paused\n", process.communicate()


def lines_with(program, text):
    """The numbers of a program's lines that hold the text."""
    return [at for at, line in enumerate((PROGRAMS / program).read_text().splitlines(), 1) if text in line]
