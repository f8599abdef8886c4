"""How vLLM divides its pool, worked out from a config. This needs no vLLM, and a test holds it to the engine's figures.

All pages of the pool have one size. A page holds one layer's state, or a block of tokens of one attention layer, so the
block grows until its page is as large as a state, and the state is padded to match.
"""

import math
from typing import Any, NamedTuple

import torch

from hf_stepquant import QuantPlan
from hf_stepquant.calibration.widths import MAX_BITS, MIN_BITS
from hf_stepquant_engine import Frame
from hf_stepquant_engine.families import attention_layers, attention_values, can_share, convolution_values
from hf_stepquant_kernels.geometry import round_up


class Engine(NamedTuple):
    """vLLM's settings. `pool_nbytes` is its `--kv-cache-memory-bytes`, which each process has to itself."""

    pool_nbytes: int
    context: int
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    tensor_parallel: int = 1
    drafts: int = 0
    prefix_caching: bool = True


def _pages_a_request(attention: tuple[int, int], state: tuple[int, int]) -> tuple[int, int]:
    """From each kind's layers and the pages that one of them takes: a group's layers, and a request's pages in each."""
    fewest, most = sorted((attention[0], state[0]))
    group = most if most < 1.5 * fewest or not fewest else fewest
    return group, sum(math.ceil(layers / group) * pages for layers, pages in (attention, state))


def predict_capacity(config: Any, plan: QuantPlan, engine: Engine) -> dict[str, Any]:
    """The block size and maximum concurrency that vLLM logs, for FP32, BF16 and packed states."""
    text, shape = config.get_text_config(decoder=True), plan.shape
    if not can_share(shape.geometry, engine.tensor_parallel):
        raise ValueError(f"{engine.tensor_parallel} processes cannot share {shape.geometry.key_heads} key heads.")
    share = shape.share(engine.tensor_parallel).geometry
    token_nbytes = attention_values(text, engine.tensor_parallel) * engine.dtype.itemsize
    convolution = convolution_values(text, shape, engine.tensor_parallel, engine.drafts) * engine.dtype.itemsize
    step = token_nbytes * (128 if engine.device == "cpu" or shape.model_type == "kimi_linear" else 16)

    def with_state(nbytes: int, more_pages: int) -> dict[str, Any]:
        page = round_up(convolution + nbytes, step)
        block = page // token_nbytes
        group, pages = _pages_a_request(
            (attention_layers(text, shape), math.ceil(engine.context / block)),
            (len(shape.layers), 1 + engine.prefix_caching + more_pages),
        )
        concurrency = engine.pool_nbytes // (group * page) / pages
        return {"block_size": block, "padding": page / (convolution + nbytes) - 1, "max_concurrency": concurrency}

    # A dense state takes a page for each draft, and in Mamba2 one for a checkpoint from the middle of a prompt.
    dense_pages = engine.drafts + (engine.prefix_caching and not share.erases)
    frame = Frame.of(plan, engine.tensor_parallel, engine.drafts)
    beside_the_page = convolution + frame.end - frame.page_nbytes
    pages = range(step, beside_the_page + MAX_BITS * share.values // 8 + 1, step)
    budgets = [math.floor(800 * (page - beside_the_page) / share.values) / 100 for page in pages]
    return {
        **engine._asdict(),
        "dtype": str(engine.dtype).removeprefix("torch."),
        "fp32": with_state(4 * share.values, dense_pages),
        "bf16": with_state(2 * share.values, dense_pages),
        "packed": with_state(math.prod(frame.shape), 0),
        "budgets_without_padding": [bits for bits in budgets if bits >= MIN_BITS],
    }
