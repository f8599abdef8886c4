"""vLLM's CPU attention takes an FP8 cache only with AVX-512. This stands in for those kernels on any CPU.

The engine still sizes and shares its pool as it does for FP8, which is all that a packed state can notice.
"""

import torch
import torch.nn.functional as F
from vllm.v1.attention.backends import cpu_attn

FP8 = torch.float8_e4m3fn


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.view(torch.uint8)[slots // block, :, slots % block] = new[: len(slots)].to(FP8).view(torch.uint8)


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts, block = query_start_loc.tolist(), key_cache.shape[2]
    for first, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        held = (x.view(torch.uint8)[blocks[: -(-length // block)]] for x in (key_cache, value_cache))
        keys, values = (x.transpose(0, 1).flatten(1, 2)[:, :length].view(FP8).float() for x in held)
        visible = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        queries = query[first:end].transpose(0, 1).float()
        result = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[first:end] = result.transpose(0, 1)


def use_fp8_attention(monkeypatch):
    monkeypatch.setattr(cpu_attn.CPUAttentionBackend, "supports_kv_cache_dtype", lambda _: True)
    monkeypatch.setattr(cpu_attn, "_get_attn_isa", lambda *_, **__: "vec")
    monkeypatch.setattr(cpu_attn.ops, "cpu_attn_get_scheduler_metadata", lambda **_: None)
    monkeypatch.setattr(cpu_attn.ops, "cpu_attn_reshape_and_cache", _store)
    monkeypatch.setattr(cpu_attn.ops, "cpu_attention_with_kv_cache", _attend)
