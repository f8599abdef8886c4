"""vLLM's CUDA layers, stock or packed, driven on a CPU by vLLM's own metadata. Run them inside `on_ptx`.

Import this before the rest of vLLM, which would otherwise replace Triton by stubs on a CPU.
"""

import contextlib
import importlib.util
import tempfile
from unittest import mock

import torch
import triton
import triton.language
import vllm.triton_utils

vllm.triton_utils.triton, vllm.triton_utils.tl = triton, triton.language

# ruff: noqa: E402
from transformers import AutoConfig
from triton.runtime import Autotuner
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.ops import causal_conv1d, mamba_ssm, ssd_chunk_state, ssd_combined
from vllm.platforms import current_platform
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder

from hf_stepquant_engine import Frame
from hf_stepquant_vllm.kimi import PackedKimiLayer
from hf_stepquant_vllm.layer import PackedMixin
from hf_stepquant_vllm.mamba2 import PackedMamba2Layer
from hf_stepquant_vllm.model import PackedModel
from hf_stepquant_vllm.qwen import PackedQwenLayer

HIDDEN = 64
CACHE_GROUPS = 3  # as in a model with three recurrent layers to each attention layer


def _as_on_cuda(stock):
    """On a CPU, the last lines of some modules replace their Triton functions."""
    spec = importlib.util.find_spec(stock.__name__)
    with (
        mock.patch.object(current_platform, "is_cpu", return_value=False),
        mock.patch("vllm.triton_utils.HAS_TRITON", True),
    ):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


_CONVOLUTION, _SCAN, _STEP = map(_as_on_cuda, (causal_conv1d, ssd_combined, mamba_ssm))
ssd_chunk_state.softplus = _STEP.softplus


@contextlib.contextmanager
def cuda_kernels():
    """Make vLLM's layers call their Triton kernels, each in its first configuration."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1]))
        stack.enter_context(mock.patch.object(Autotuner, "_bench", lambda *_, **__: [0.0]))
        stack.enter_context(
            mock.patch.object(
                kimi_gdn_linear_attn, "gather_initial_states", lambda pool, slots, _: 0 * pool[slots].nan_to_num()
            )
        )
        for module, name in ((_SCAN, "mamba_chunk_scan_combined_varlen"), (_STEP, "selective_state_update")):
            stack.enter_context(mock.patch.object(mamba_mixer2, name, getattr(module, name)))
        stack.enter_context(mock.patch("torch.accelerator.device_index", contextlib.nullcontext))
        for user in (causal_conv1d, qwen_gdn_linear_attn, kimi_gdn_linear_attn, mamba_mixer2):
            for name in ("causal_conv1d_fn", "causal_conv1d_update"):
                stack.enter_context(mock.patch.object(user, name, getattr(_CONVOLUTION, name)))
        yield


@contextlib.contextmanager
def configured(geometry, drafts=0, dtype="bfloat16", **options):
    """vLLM's config for a Qwen3.5 with those heads. The other families' layers take it too."""
    sizes = {"linear_key_head_dim": geometry.key_dim, "linear_value_head_dim": geometry.value_dim}
    sizes |= {"linear_num_key_heads": geometry.key_heads, "linear_num_value_heads": geometry.value_heads}
    drafting = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 3} if drafts else None
    options |= {"dtype": dtype, "max_model_len": 256, "enforce_eager": True, "enable_prefix_caching": False}
    with tempfile.TemporaryDirectory() as folder:
        names = {"architectures": ["Qwen3_5ForCausalLM"], "hidden_size": HIDDEN, "chunk_size": 32}
        AutoConfig.for_model("qwen3_5_text", **names, **sizes).save_pretrained(folder)
        config = EngineArgs(
            folder, skip_tokenizer_init=True, speculative_config=drafting, **options
        ).create_engine_config()
        with set_current_vllm_config(config), cuda_kernels(), torch.no_grad():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel()
            try:
                yield config
            finally:
                cleanup_dist_env_and_memory()


class Layers:
    """The layers of a plan, with random weights and pools of rubbish. Each layer gets the same input."""

    def __init__(self, config, plan, is_packed, slots):
        self.config, geometry, text = config, plan.shape.geometry, config.model_config.hf_text_config
        kind = PackedQwenLayer
        if geometry.gate == "kda":
            sizes = {"kda_layers": [1], "full_attn_layers": [], "short_conv_kernel_size": 4}
            sizes |= {"num_heads": geometry.value_heads, "head_dim": geometry.key_dim}
            kind, text = PackedKimiLayer, KimiLinearConfig(hidden_size=HIDDEN, linear_attn_config=sizes)
        arguments, settings = (text, config), {}
        if geometry.gate == "mamba2":
            heads, width = geometry.value_heads, geometry.value_dim
            kind, arguments = PackedMamba2Layer, (HIDDEN, geometry.key_dim, 4, heads * width, True, False)
            settings = {"n_groups": geometry.key_heads, "num_heads": heads, "head_dim": width}
            settings |= {"model_config": config.model_config, "cache_config": config.cache_config}
        kind, frame = kind if is_packed else kind.__bases__[1], Frame.of(plan, 1, config.num_speculative_tokens)
        with (
            mock.patch.dict("vllm.model_executor.custom_op.op_registry_oot", clear=True),
            mock.patch.object(PackedMixin, "next_model", PackedModel(plan, frame, "triton", slots), create=True),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            self.layers = [
                kind(*arguments, prefix=f"layers.{index}.{kind.__name__}", **settings) for index in plan.shape.layers
            ]
        generator = torch.Generator().manual_seed(0)
        for layer in self.layers:
            for name, parameter in layer.named_parameters():
                mean = {"A_log": -2, "A": -0.6, "dt_bias": -2 * bool(settings)}.get(name, float("norm" in name))
                parameter.normal_(mean, 0.5 if "conv" in name else 0.14, generator=generator)
            for module in layer.modules():
                module.cpu_linear = torch.nn.functional.linear
            if hasattr(layer, "o_norm"):
                layer.o_norm._forward_method = layer.o_norm.forward_cuda
            nbytes = layer.get_kv_cache_spec(config).page_size_bytes
            layer.bind_kv_cache(torch.full((slots, 1, 1, nbytes), -1, dtype=torch.int8))

    def metadata(self, slots, lengths, seen, accepted=None, drafts=None, padding=0):
        """For each layer. `slots` has a row of blocks for each request, and `padding` tokens follow the last."""
        starts, totals = torch.tensor([0, *lengths]).cumsum(0).int(), (torch.tensor(seen) + torch.tensor(lengths)).int()
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=totals,
            seq_lens_cpu_upper_bound=totals,
            num_reqs=len(slots),
            num_actual_tokens=sum(lengths) + padding,
            max_query_len=max(lengths),
            max_seq_len=int(totals.max()),
            block_table_tensor=torch.tensor(slots, dtype=torch.int32).view(len(slots), -1),
            slot_mapping=torch.zeros(sum(lengths) + padding, dtype=torch.long),
            is_prefilling=(torch.tensor(seen) == 0) & (torch.tensor(lengths) > 0),
        )
        spec = self.layers[0].get_kv_cache_spec(self.config)
        kind = Mamba2AttentionMetadataBuilder if hasattr(self.layers[0], "D") else GDNAttentionMetadataBuilder
        builder = kind(spec, [self.layers[0].prefix], self.config, torch.device("cpu"))
        drafting = {"num_accepted_tokens": accepted, "num_decode_draft_tokens_cpu": drafts}
        built = [builder.build(0, common, **drafting) for _ in range(CACHE_GROUPS)]
        return {layer.prefix: built[index % CACHE_GROUPS] for index, layer in enumerate(self.layers)}

    def forward(self, hidden, metadata=None):
        """`[tokens, layers, hidden]`. With no metadata, this is a pass of vLLM's start-up."""
        with set_forward_context(metadata, self.config):
            outputs = [x.forward_cuda(hidden) if hasattr(x, "in_proj_qkvz") else x(hidden, None) for x in self.layers]
        return torch.stack(outputs, dim=1)
