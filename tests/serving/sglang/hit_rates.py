"""Write the report that `../agents.py` describes to the path that is given. Run it with SGLang's Python."""

from . import conftest  # noqa: F401  It must choose the platform before SGLang is imported.

# isort: split
import functools
import sys
import tempfile
from pathlib import Path

from .. import agents
from .engines import engine


def measure(folder, is_packed, host_gib):
    options = dict.fromkeys(("max_total_tokens", "max_mamba_cache_size"))
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "context_length": 24576, "max_running_requests": 1}
    options |= {"enable_hierarchical_cache": True, "hicache_ratio": host_gib / agents.DEVICE_GIB, "page_size": 64}
    options |= {"mamba_ssm_dtype": "bfloat16", "chunked_prefill_size": 8192, "mamba_track_interval": 256}
    variables = {"FREE_GIB": str(agents.DEVICE_GIB / agents.SCALE), "SPOIL": str(folder / "never")}
    stand_ins = "stand_ins.fixed_memory stand_ins.no_model copies.enable"
    with engine(folder, folder if is_packed else "", stand_ins, variables, **options) as served:
        return agents.hit_rates(lambda prompt: served.complete([prompt], 1)[0]["meta_info"]["cached_tokens"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        agents.write_model(folder := Path(name), is_scaled=True)
        agents.report(functools.partial(measure, folder), sys.argv[1])
