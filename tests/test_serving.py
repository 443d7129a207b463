"""Serving engines' steps, and how their workers end."""

import sys

import pytest
from harness import PROGRAMS, agent, eventually, faults
from toolchain import APART, LOOPBACK_ONLY

ON_THE_CPU = {
    **LOOPBACK_ONLY,
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": 20,
    "SGLANG_USE_CPU_ENGINE": 1,
    "SGLANG_NCCL_SO_PATH": "none",
}
RUNS = [("prefill", 2, 49), ("decode", 2, 4), ("mixed", 2, 9)]
# Like the engines', a worker survives its exceptions until its parent stops it.
WORKERS = """
import multiprocessing, os, signal, time, torch
from types import SimpleNamespace as Fields
from vllm.v1.worker.worker_base import WorkerWrapperBase

def work(rank, script, done):
    os.environ["GPUTRACE_RANK"] = str(rank)
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo", rank=rank)
    for action in script:
        plan = Fields(num_scheduled_tokens={"a": 1}, scheduled_spec_decode_tokens={}, scheduled_new_reqs=[])
        plan.total_num_scheduled_tokens, plan.action = 1, action
        try:
            WorkerWrapperBase().execute_model(plan)
        except ValueError:
            pass
    done.send(None)
    time.sleep(600)

def start(rank, script):
    ready, done = multiprocessing.Pipe()
    worker = multiprocessing.Process(target=work, args=(rank, script, done))
    worker.start()
    ready.recv()
    return worker
"""


def serve(site, engine, ranks, status=0, **env):
    env = {**ON_THE_CPU, "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks), **env}
    site.run(APART / "frameworks" / "bin" / "python", PROGRAMS / "serving.py", engine, ranks, env=env, status=status)
    return site.report()


@pytest.mark.frameworks
@pytest.mark.parametrize(("engine", "ranks"), [("vllm", 2), ("sglang", 1), ("sglang", 2)])
def test_a_real_engine_serves_a_model(site, engine, ranks):
    assert faults(serve(site, engine, ranks)).keys() <= {"straggler"}
    assert site.query("SELECT DISTINCT source, world_size FROM processes WHERE rank IS NOT NULL") == [(engine, ranks)]
    for rank in range(ranks):
        steps = site.query(f"SELECT phase, batch_size, tokens FROM steps WHERE rank = {rank} ORDER BY step")
        assert steps[:5] == [("prefill", 1, 32), ("prefill", 1, 1), *[("decode", 1, 1)] * 3]
        # How the next two prompts are batched depends on when they arrive.
        assert (sum(tokens for *_, tokens in steps[5:]), max(size for _, size, _ in steps)) == (2 * (20 + 3), 2)
    assert site.query("SELECT * FROM gaps") == []


@pytest.mark.frameworks
@pytest.mark.parametrize(("engine", "status"), [("vllm", 1), ("sglang", -9)])
def test_the_worker_of_a_real_engine_that_raised_is_named(site, engine, status):
    report = serve(site, engine, 2, status, FAILS=1, GPUTRACE_STALL="5s")
    assert faults(report) == {"crash": [1]}
    assert 'raised "RuntimeError: it was bound to fail"' in report["verdict"]


def install_engine(site):
    folder = site.folder / "vllm" / "v1" / "worker"
    folder.mkdir(parents=True)
    (folder / "worker_base.py").write_text("""import torch
class WorkerWrapperBase:
    def execute_model(self, scheduler_output):
        if scheduler_output.action == "!":
            raise ValueError("it was \\x1b[31mbad\\nand long")
        if scheduler_output.action == "?":
            raise ValueError("Connection closed by peer")
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))""")


def with_workers(site, program):
    install_engine(site)
    site.run(sys.executable, "-c", WORKERS + program)
    return site.report()


@pytest.mark.parametrize(
    ("script", "is_named"),
    [
        ("..!", True),
        ("..!" + "." * 16, True),
        ("..!" + "." * 17, False),
        ("..!" + "." * 16 + "!.", True),
        # What a peer's end does to it, as when a busy job is cancelled.
        ("..?", False),
    ],
)
def test_a_caught_exception_is_a_crash_unless_the_worker_gets_over_it(site, script, is_named):
    """Its peer is behind, and is killed at once."""
    program = f"""
workers = [start(0, ".."), start(1, {script!r})]
[worker.kill() for worker in workers], [worker.join() for worker in workers]"""
    report = with_workers(site, program)
    assert faults(report) == ({"crash": [1]} if is_named else {})
    assert ('raised "ValueError: it was \\u{1b}[31mbad" at step 2' in report["verdict"]) == is_named


def test_a_worker_that_is_killed_while_others_run_on_is_named_with_its_killer(site):
    program = """
workers = [start(rank, "...") for rank in range(3)]
workers[1].kill()
time.sleep(2)
for worker in workers:
    worker.terminate()
    worker.join()"""
    report = with_workers(site, program)
    assert faults(report) == {"crash": [1]}
    killer = site.value("SELECT parent_pid FROM processes WHERE rank = 1")
    assert f"process {killer} on" in report["findings"][0]["action"]


def test_a_worker_that_raised_is_named_while_it_lives_and_its_peer_waits(site):
    install_engine(site)
    server = site.serve()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": site.reserve_port(), "WORLD_SIZE": 2}
    for rank, script in enumerate(["....", "...!"]):
        program = f"{WORKERS}\nwork({rank}, {script!r}, Fields(send=id))"
        site.start(sys.executable, "-c", program, env=agent(server.port, rank, GPUTRACE_STALL="2s", **meeting))
    eventually(lambda: site.jobs() and site.value("SELECT count(DISTINCT rank) FROM heartbeats WHERE stalled") == 2, 90)
    report = eventually(lambda: faults(report := site.report()) and report)
    assert (report["state"], faults(report), report["findings"][0]["cause"]) == ("running", {"crash": [1]}, "error")
    assert 'raised "ValueError' in report["verdict"]


@pytest.mark.parametrize(
    ("ending", "killer", "found"),
    [
        ("worker.kill()", True, {}),
        # As the kernel does it, unseen. Killing it again afterwards changes nothing.
        (
            "signal.pidfd_send_signal(os.pidfd_open(worker.pid), 9)\n"
            "os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)\n"
            "os.kill(worker.pid, 9)",
            False,
            {"crash": [0]},
        ),
    ],
)
def test_a_worker_that_its_engine_kills_has_not_crashed(site, ending, killer, found):
    report = with_workers(site, f"worker = start(0, '...')\n{ending}\nworker.join()")
    assert faults(report) == found
    ended = "SELECT signal, (attrs->>'killer_pid')::INT IS NOT DISTINCT FROM parent_pid FROM processes WHERE rank = 0"
    assert site.query(ended) == [(9, killer)]


def test_a_step_is_one_run_of_an_engines_model(site):
    """On stand-ins, so that it needs neither engine."""
    modules = {
        "vllm/v1/worker/worker_base.py": "class WorkerWrapperBase:\n def execute_model(self, scheduler_output): pass",
        "sglang/srt/model_executor/model_runner.py": "class ModelRunner:\n def forward(self, forward_batch): pass",
    }
    for path, source in modules.items():
        (site.folder / path).parent.mkdir(parents=True)
        (site.folder / path).write_text(source)
    program = """
import torch
from types import SimpleNamespace as Fields
from sglang.srt.model_executor.model_runner import ModelRunner
from vllm.v1.worker.worker_base import WorkerWrapperBase
for tokens, drafts in [({"a": 40, "b": 9}, {}), ({}, {}), ({"a": 1, "b": 3}, {"b": [5, 6]}), ({"a": 1, "c": 8}, {})]:
    plan = Fields(num_scheduled_tokens=tokens, scheduled_spec_decode_tokens=drafts, scheduled_new_reqs=[])
    plan.total_num_scheduled_tokens = sum(tokens.values())
    WorkerWrapperBase().execute_model(plan)
for mode, tokens in [("EXTEND", 49), ("DECODE", 4), ("MIXED", 9)]:
    ModelRunner().forward(Fields(forward_mode=Fields(name=mode), batch_size=2, input_ids=torch.zeros(tokens)))"""
    site.run(sys.executable, "-c", program)
    assert site.query("SELECT phase, batch_size, tokens FROM steps WHERE source = 'engine' ORDER BY step") == RUNS * 2


def test_a_prompts_last_token_is_prefill_and_the_warm_up_is_no_step(site):
    folder = site.folder / "vllm" / "v1" / "worker"
    folder.mkdir(parents=True)
    method = "\n def execute_model(self, scheduler_output): pass"
    (folder / "worker_base.py").write_text("import torch\nclass WorkerWrapperBase:" + method)
    (folder / "gpu_worker.py").write_text("from . import worker_base\nclass Worker:" + method)
    program = """
import torch
from types import SimpleNamespace as Fields
from vllm.v1.worker.gpu_worker import Worker, worker_base
for worker, outputs in [(Worker(), [0, 0]), *((worker_base.WorkerWrapperBase(), [n, n // 2]) for n in range(3))]:
    plan = Fields(num_scheduled_tokens={"a": 1, "b": 1}, scheduled_spec_decode_tokens={}, scheduled_new_reqs=[])
    plan.total_num_scheduled_tokens = 2
    plan.scheduled_cached_reqs = Fields(req_ids=["a", "b"], num_output_tokens=outputs)
    worker.execute_model(plan)"""
    site.run(sys.executable, "-c", program)
    assert site.query("SELECT phase FROM steps ORDER BY step") == [("prefill",), ("mixed",), ("decode",)]
