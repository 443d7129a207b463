"""Serving engines: a step is one run of the model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import native
from .patching import after_import, in_range, outermost, wrap

UNKNOWN = -1
VLLM_BASE = "vllm.v1.worker.worker_base"
VLLM_START = ("load_model", "determine_available_memory", "initialize_from_config", "compile_or_warm_up_model")
SGLANG_PHASES = {"DECODE": b"decode", "TARGET_VERIFY": b"decode", "MIXED": b"mixed", "IDLE": b"idle"}


def _note_error(error: Exception) -> None:
    """Engines catch these and stop their workers, whose statuses then show nothing."""
    native.raised(native.text(": ".join([type(error).__name__, *str(error).splitlines()[:1]])))


def _watch(owner: Any, *names: str) -> None:
    for name in vars(owner).keys() & names:
        wrap(owner, name, lambda _: None, _note_error)


def _vllm_phase(plan: Any) -> bytes:
    tokens, drafts = plan.num_scheduled_tokens, plan.scheduled_spec_decode_tokens
    # The last chunk of a prompt may be a single token. Only recent versions say who has no output yet.
    running = getattr(plan, "scheduled_cached_reqs", None)
    outputs = getattr(running, "num_output_tokens", ())
    prompting = {request.req_id for request in plan.scheduled_new_reqs}
    if running is not None and 0 in outputs:
        prompting.update(name for name, count in zip(running.req_ids, outputs) if count == 0)
    if not prompting and plan.total_num_scheduled_tokens == len(tokens):
        return b"decode"
    prefills = sum(name in prompting or count > 1 + len(drafts.get(name, ())) for name, count in tokens.items())
    return b"decode" if prefills == 0 else b"prefill" if prefills == len(tokens) else b"mixed"


def _vllm_run(arguments: dict[str, Any]) -> Callable[[], None] | None:
    plan = arguments["scheduler_output"]
    # With nothing scheduled it only tidies up.
    if not plan.total_num_scheduled_tokens:
        return None
    native.begin_run(_vllm_phase(plan), len(plan.num_scheduled_tokens), plan.total_num_scheduled_tokens)
    return native.end_run  # type: ignore[no-any-return]


def _own(engine: Any, owners: dict[str, bytes]) -> None:
    for name, owner in owners.items():
        if name in vars(engine):
            wrap(engine, name, in_range(b"user", b"gputrace.owner:" + owner))


def _vllm_wrapper() -> Any:
    """What an executor calls, on any device. A worker's warm-up goes round it, and so makes no steps."""
    wrapper = getattr(sys.modules.get(VLLM_BASE), "WorkerWrapperBase", object)
    return wrapper if "execute_model" in vars(wrapper) else None


@after_import(VLLM_BASE)
def _vllm_any_device(_: Any) -> None:
    if wrapper := _vllm_wrapper():
        wrap(wrapper, "execute_model", _vllm_run, _note_error)


@after_import("vllm.v1.worker.gpu_worker")
def _vllm(module: Any) -> None:
    if _vllm_wrapper() is None:
        wrap(module.Worker, "execute_model", _vllm_run, _note_error)
    _watch(module.Worker, *VLLM_START, "sample_tokens")
    _own(module.Worker, {"load_model": b"weights", "initialize_from_config": b"kv_cache"})


@outermost
def _sglang_run(arguments: dict[str, Any]) -> Callable[[], None] | None:
    if getattr(arguments["self"], "is_draft_worker", False):
        return None
    batch = arguments["forward_batch"]
    tokens = UNKNOWN if batch.input_ids is None else batch.input_ids.shape[0]
    native.begin_run(SGLANG_PHASES.get(batch.forward_mode.name, b"prefill"), batch.batch_size, tokens)
    return native.end_run  # type: ignore[no-any-return]


@after_import("sglang.srt.model_executor.model_runner")
def _sglang(module: Any) -> None:
    wrap(module.ModelRunner, "forward", _sglang_run, _note_error)
    _own(
        module.ModelRunner,
        {"load_model": b"weights", "init_memory_pool": b"kv_cache", "alloc_memory_pool": b"kv_cache"},
    )


@after_import("sglang.srt.managers.scheduler")
def _sglang_scheduler(module: Any) -> None:
    _watch(module.Scheduler, "__init__", "run_event_loop")
