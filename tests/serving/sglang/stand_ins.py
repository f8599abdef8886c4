"""Changes that a test can ask for in the engine's processes, by name."""

import collections
import json
import os

from torch.utils._python_dispatch import TorchDispatchMode

from hf_stepquant.model.patching import wrap

from .ptx_platform import REPORT


class Operators(TorchDispatchMode):
    """Counts torch's operators that would launch a kernel or wait for the device."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


def gpu_kernels():
    """Our Triton kernels in the place of the CPU's. Each step's launches in the recurrent layers go to the log."""
    from hf_stepquant_engine import on_gpu
    from hf_stepquant_sglang import backend, delta

    backend.kernels_for = lambda device: "triton"
    on_gpu.DENSE_NBYTES = 2**19  # Two prompts at a time.

    def counted(stock, *arguments, **keywords):
        silent, REPORT.launches = REPORT.launches, []
        with Operators() as operators:
            result = stock(*arguments, **keywords)
        launches = collections.Counter(launch.kernel.name for launch in REPORT.launches) + operators.counts
        REPORT.launches = silent
        races = [race[0] for race in REPORT.races]
        print("LAUNCHES", json.dumps([stock.__name__, launches, races]), flush=True)
        return result

    for name in ("packed_decode", "target_verify"):
        wrap(delta.Dispatcher, name, counted)
    wrap(on_gpu.GpuStates, "commit", counted)


def retractions():
    """What SGLANG_TEST_RETRACT does. SGLang reads that variable on import, before a test can set it."""
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT = True


def fixed_memory():
    """As if `FREE_GIB` were left beside the weights and SGLang's reserve."""
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator as Configurator

    free = float(os.environ["FREE_GIB"])
    Configurator._profile_available_bytes = lambda own, _: int(own._handle_max_mamba_cache(free) * 2**30)


def latent_attention():
    """`torch_native` has Kimi-Linear's attention only in the form that works on the latent cache."""
    from sglang.srt.models.deepseek_v2 import AttnForwardMethod, DeepseekV2AttentionMLA

    DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: AttnForwardMethod.MLA
