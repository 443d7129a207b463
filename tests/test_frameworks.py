"""Ranks and steps from frameworks other than plain PyTorch."""

import sys

import pytest
from harness import PROGRAMS, faults
from toolchain import APART, LOOPBACK_ONLY

JOB = PROGRAMS / "frameworks.py"


def check_ranks(site, source):
    said = """
        SELECT rank, name, world_size, p.source FROM ranges JOIN processes p USING (process, rank)
        WHERE name LIKE 'I am%'"""
    assert sorted(site.query(said)) == [(rank, f"I am {rank}", 2, source) for rank in range(2)]
    assert site.query("SELECT count(DISTINCT (job, attempt)) FROM processes WHERE rank IS NOT NULL") == [(1,)]
    assert site.query("SELECT * FROM gaps WHERE source = 'python'") == []


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["jax", "lightning", "mindspore", "ray", "vllm"])
def test_ranks_and_steps_under_the_real_framework(site, name):
    python = APART / ("mindspore" if name == "mindspore" else "frameworks") / "bin" / "python"
    site.run(python, JOB, name, site.reserve_port(), env=LOOPBACK_ONLY)
    # MindSpore goes on to set variables that agree.
    check_ranks(site, {"lightning": "pytorch", "mindspore": "rank_table"}.get(name, name))
    for rank in range(2):
        steps = site.query(f"SELECT phase, batch_size, tokens FROM steps WHERE rank = {rank} ORDER BY step")
        assert steps == [(None, None, None)] * 3 * (name in ("lightning", "ray"))
    assert faults(site.report()) == {}


def test_a_finder_that_asks_all_the_others_still_ends(site):
    program = """
import sys
class Finder:
    def find_spec(self, *arguments):
        return next(filter(None, (other.find_spec(*arguments) for other in sys.meta_path if other is not self)), None)
sys.meta_path.insert(0, Finder())
import torch"""
    site.run(sys.executable, "-c", program)
    assert site.query("SELECT * FROM gaps") == []


def test_an_adapter_that_does_not_fit_is_a_gap_and_the_program_runs_on(site):
    folder = site.folder / "vllm" / "v1" / "worker"
    folder.mkdir(parents=True)
    (folder / "worker_base.py").write_text(
        "class WorkerWrapperBase:\n    def execute_model(self, plan): return 1 / plan"
    )
    program = """
import torch, importlib.machinery
from vllm.v1.worker import worker_base
assert type(worker_base.__loader__) is type(worker_base.__spec__.loader) is importlib.machinery.SourceFileLoader
worker = worker_base.WorkerWrapperBase()
print(worker.execute_model(2), worker.execute_model(plan=4))
worker.execute_model(0)"""
    result = site.run(sys.executable, "-c", program, status=1)
    assert (result.stdout, "ZeroDivisionError" in result.stderr) == ("0.5 0.25\n", True)
    assert site.value("SELECT detail FROM gaps").startswith(
        "The adapter for WorkerWrapperBase.execute_model does not fit"
    )
