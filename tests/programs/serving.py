"""A real engine serves a small model on the CPU: `serving.py ENGINE RANKS`. Its tokens must match Transformers."""

import os
import sys

import torch
import transformers

MODEL = "model"
NEW_TOKENS = 4
# Prompts are taken this many tokens at a time, so the last chunk of the first is a single token.
CHUNK = 32
BATCHES = [[list(range(3, 3 + CHUNK + 1))], [list(range(50, 70)), list(range(80, 100))]]


def vllm(ranks):
    from vllm import LLM, SamplingParams

    engine = LLM(
        MODEL,
        worker_cls="vllm_kernels.Worker",
        tensor_parallel_size=ranks,
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=2,
        kv_cache_memory_bytes=8 << 20,
    )
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    for batch in BATCHES:
        prompts = [{"prompt_token_ids": prompt} for prompt in batch]
        yield from (list(result.outputs[0].token_ids) for result in engine.generate(prompts, sampling, use_tqdm=False))


def sglang(ranks):
    from sglang import Engine

    engine = Engine(
        model_path=MODEL,
        device="cpu",
        attention_backend="torch_native",
        tp_size=ranks,
        dtype="float32",
        skip_tokenizer_init=True,
        chunked_prefill_size=CHUNK,
        max_total_tokens=1024,
    )
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    for batch in BATCHES:
        yield from (result["output_ids"] for result in engine.generate(input_ids=batch, sampling_params=sampling))
    engine.shutdown()


def expected(model):
    for prompt in (prompt for batch in BATCHES for prompt in batch):
        yield model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)[0, len(prompt) :].tolist()


def fail_on_a_whole_chunk(_, inputs):
    is_rank_1 = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
    if is_rank_1 and inputs and torch.is_tensor(inputs[0]) and inputs[0].shape[-2:] == (CHUNK, 128):
        raise RuntimeError("it was bound to fail")


# Each worker imports this file.
if "FAILS" in os.environ:
    torch.nn.modules.module.register_module_forward_pre_hook(fail_on_a_whole_chunk)

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, max_position_embeddings=128, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(MODEL)
    served, wanted = list(globals()[sys.argv[1]](int(sys.argv[2]))), list(expected(model))
    assert served == wanted, (served, wanted)
