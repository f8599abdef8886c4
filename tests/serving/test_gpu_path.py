"""The layers as they run on CUDA, driven by vLLM's own metadata, with every Triton kernel interpreted."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch
import triton.language as tl
from triton.runtime import Autotuner
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.platforms import current_platform
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from hf_stepquant import QuantPlan
from hf_stepquant.plan import StateShape
from hf_stepquant_kernels import Geometry
from hf_stepquant_vllm import on_gpu
from hf_stepquant_vllm.frame import PADDING, Frame
from hf_stepquant_vllm.kimi import PackedKimiLayer
from hf_stepquant_vllm.layer import PackedLayer
from hf_stepquant_vllm.qwen import PackedQwenLayer

from .engines import DRAFTS, SETTINGS

WIDTH, HIDDEN, LENGTH = 32, 128, 20
# Each step's requests, as (slot, tokens, how many of them stand). `None` is for tokens that are not drafts.
PLAIN = [
    [(3, 7, None), (1, 1, None)],
    [(1, 1, None), (3, 5, None), (2, 4, None)],
    *[[(2, 1, None), (3, 1, None), (1, 1, None), (PADDING, 0, None)]] * 4,
    [(1, 1, None), (2, 3, None)],
]
WITH_DRAFTS = [
    [(3, 7, None), (1, 2, None)],
    [(3, 4, 2), (1, 4, 4), (2, 3, None)],
    [(1, 4, 1), (3, 2, 2), (2, 4, 3), (PADDING, 0, None)],
    [(1, 1, 1), (3, 1, 1), (2, 1, 1)],
]


class Counter(int):
    """A loop's counter is a tensor to the compiler, and an `int` to the interpreter."""

    def to(self, _):
        return self


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
    monkeypatch.setattr(
        kimi_gdn_linear_attn, "gather_initial_states", lambda pool, slots, _: 0 * pool[slots].nan_to_num()
    )
    # The interpreter replaces the functions of `tl` while it runs, which misses these aliases.
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.third_party.flash")]:
        for name in {"exp", "exp2", "log", "log2"} & {*vars(module)}:
            monkeypatch.setattr(module, name, lambda x, name=name: getattr(tl, name)(x))
        monkeypatch.setattr(module, "range", lambda *bounds: map(Counter, range(*bounds)), raising=False)
    # On a CPU, the last lines of this module replace its Triton functions.
    spec = importlib.util.find_spec("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    with mock.patch.object(current_platform, "is_cpu", return_value=False):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    # Its grid function writes tensors into the arguments, which the interpreter has already made into pointers.
    launch = module._causal_conv1d_fwd_kernel.run
    module._causal_conv1d_fwd_kernel.run = lambda *a, grid, **k: launch(*a, grid=lambda meta: grid(dict(meta)), **k)
    for user in (on_gpu, qwen_gdn_linear_attn, kimi_gdn_linear_attn):
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            monkeypatch.setattr(user, name, getattr(module, name))


@pytest.fixture(params=[PLAIN, WITH_DRAFTS], ids=["plain", "drafts"])
def scenario(request, models, tmp_path):
    sizes = {"linear_key_head_dim": WIDTH, "linear_value_head_dim": WIDTH}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    options = {**SETTINGS, "hf_overrides": sizes, "enable_prefix_caching": False, "dtype": "float16"}
    drafts = dict(DRAFTS) if request.param is WITH_DRAFTS else None
    config = EngineArgs(models["qwen3_5"], speculative_config=drafts, **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.float16), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        initialize_model_parallel()
        yield config, request.param
    cleanup_dist_env_and_memory()


def packed_and_stock(gate, config, monkeypatch):
    geometry = Geometry(gate, 2, 1 if gate == "gdn" else 2, WIDTH, WIDTH)
    plan = QuantPlan.build(StateShape("test", (0,), geometry), torch.full((1, 2, WIDTH), 8), method="readout", window=3)
    monkeypatch.setattr(PackedLayer, "next_plan", plan, raising=False)
    monkeypatch.setattr(PackedLayer, "next_frame", Frame.of(plan, 1, config.num_speculative_tokens), raising=False)
    kind, text = PackedQwenLayer, config.model_config.hf_text_config
    if gate == "kda":
        sizes = {"kda_layers": [1], "full_attn_layers": [], "num_heads": 2, "head_dim": WIDTH}
        text = KimiLinearConfig(hidden_size=HIDDEN, linear_attn_config={**sizes, "short_conv_kernel_size": 4})
        kind = PackedKimiLayer
    with mock.patch.dict("vllm.model_executor.custom_op.op_registry_oot", clear=True):
        packed, stock = kind(text, config, "layers.0.packed"), kind.__bases__[1](text, config, "layers.0.stock")
    for name, parameter in packed.named_parameters():
        parameter.normal_(-2 if name == "A_log" else float("norm" in name), 0.5 if "conv" in name else 0.1)
    stock.load_state_dict(packed.state_dict())
    for layer in (packed, stock):
        for module in layer.modules():
            module.cpu_linear = torch.nn.functional.linear
        pool = torch.full((4, 1, 1, layer.get_kv_cache_spec(config).page_size_bytes), -1, dtype=torch.int8)
        layer.bind_kv_cache(pool)
    packed.use_backend("triton")
    return packed, stock


def run(layer, config, hidden, slots, lengths, seen, accepted=None, drafts=None):
    starts, totals = torch.tensor([0, *lengths]).cumsum(0).int(), (torch.tensor(seen) + torch.tensor(lengths)).int()
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=totals,
        seq_lens_cpu_upper_bound=totals,
        num_reqs=len(slots),
        num_actual_tokens=len(hidden),
        max_query_len=max(lengths),
        max_seq_len=int(totals.max()),
        block_table_tensor=torch.tensor(slots, dtype=torch.int32)[:, None],
        slot_mapping=torch.zeros(len(hidden), dtype=torch.long),
        is_prefilling=torch.tensor(seen) == 0,
    )
    builder = GDNAttentionMetadataBuilder(layer.get_kv_cache_spec(config), [layer.prefix], config, torch.device("cpu"))
    with set_forward_context({layer.prefix: builder.build(0, common, accepted, drafts)}, config):
        return layer.forward_cuda(hidden) if hasattr(layer, "in_proj_qkvz") else layer(hidden, None)


@pytest.mark.parametrize("gate", ["gdn", "kda"])
def test_any_schedule_gives_what_the_stock_layer_gives_for_whole_prompts(scenario, gate, monkeypatch):
    config, steps = scenario
    packed, stock = packed_and_stock(gate, config, monkeypatch)
    hidden = torch.randn(4, LENGTH, HIDDEN)
    expected = run(stock, config, hidden[1:].flatten(0, 1), [1, 2, 3], [LENGTH] * 3, [0] * 3).view(3, LENGTH, HIDDEN)

    seen, accepted = [0] * 4, [1] * 4
    for step in steps:
        slots, lengths, standing = zip(*step, strict=True)
        inputs = [hidden[slot, seen[slot] :][:length].clone() for slot, length, _ in step]
        for tokens, count in zip(inputs, standing, strict=True):
            tokens[count or len(tokens) :].normal_()  # Drafts that will be rejected.
        padding = torch.randn(slots.count(PADDING), HIDDEN)
        drafts = torch.tensor([-1 if count is None else length - 1 for _, length, count in step])
        counts = torch.tensor([accepted[slot] for slot in slots], dtype=torch.int32)
        outputs = run(
            packed, config, torch.cat([*inputs, padding]), slots, lengths, [seen[i] for i in slots], counts, drafts
        )
        for (slot, length, count), output in zip(step, outputs[: sum(lengths)].split(lengths), strict=True):
            if slot != PADDING:
                wanted = expected[slot - 1, seen[slot] :][: count or length].float()
                # 8-bit codes and FP16 activations leave up to 1%, and one lost or extra token over 10%.
                assert (output[: len(wanted)] - wanted).norm() < 0.03 * wanted.norm(), step
                seen[slot], accepted[slot] = seen[slot] + len(wanted), count or 1
    assert (packed.frames[PADDING] == 255).all()
