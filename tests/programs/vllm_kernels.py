"""vLLM's worker for CPUs, with stand-ins for compiled kernels that its wheel for CUDA lacks. They decode greedily."""

from itertools import pairwise

import torch
from vllm import SamplingParams
from vllm import _cpu_ops as ops
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        # As it is unless `enforce_eager` is set.
        self.vllm_config.kernel_config.enable_jit_warmup = True
        return super().compile_or_warm_up_model()


def stand_in(function):
    assert hasattr(ops, function.__name__)
    setattr(ops, function.__name__, function)


def requests(mapping, starts):
    """Each one's place in the batch, its place in the worker's state, and where its tokens start and end."""
    for at, (request, (start, end)) in enumerate(zip(mapping.tolist(), pairwise(starts.tolist()))):
        yield at, request, start, end


SamplingParams.for_sampler_warmup = lambda *_, **__: SamplingParams(temperature=0)
# The other runner needs Triton.
CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
ops.cpu_attn_get_scheduler_metadata = lambda **_: None


@stand_in
def gather_block_table_cpu(table, output, mapping, *_):
    output[: len(mapping)] = table[mapping]


@stand_in
def compute_slot_mapping_cpu(table, slots, mapping, starts, positions, block_size, _, padding):
    slots.fill_(padding)
    for _, request, start, end in requests(mapping, starts):
        own = positions[start:end]
        slots[start:end] = table[request, own // block_size] * block_size + own % block_size


@stand_in
def prepare_prefill_inputs_cpu(inputs, _, mapping, starts, tokens, prompt_lengths, computed):
    for _, request, start, end in requests(mapping, starts):
        if computed[request] < prompt_lengths[request]:
            inputs[start:end] = tokens[request, computed[request] :][: end - start]


@stand_in
def prepare_pos_seq_lens_cpu(mapping, starts, computed, positions, lengths):
    lengths.zero_()
    for at, request, start, end in requests(mapping, starts):
        lengths[at] = computed[request] + end - start
        positions[start:end] = torch.arange(computed[request], lengths[at])


@stand_in
def combine_sampled_and_draft_tokens_cpu(inputs, mapping, sampled, starts, lengths, prompt_lengths, *_):
    for at, request, _, end in requests(mapping, starts):
        if lengths[at] > prompt_lengths[request]:
            inputs[end - 1] = sampled[request]
    return starts[1 : len(mapping) + 1].long() - 1


@stand_in
def post_update_cpu(mapping, computed, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for at, request, start, end in requests(mapping, starts):
        computed[request] += end - start
        if counts[at]:
            last[request] = tokens[request, lengths[request]] = sampled[at, 0]
            lengths[request] += 1


@stand_in
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@stand_in
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    blocks, places = slots // keys.shape[2], slots % keys.shape[2]
    keys[blocks, :, places], values[blocks, :, places] = key[: len(slots)], value[: len(slots)]


@stand_in
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **_):
    for blocks, length, (start, end) in zip(block_table, seq_lens.tolist(), pairwise(query_start_loc.tolist())):
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, visible
        )
        output[start:end] = attended.transpose(0, 1)
