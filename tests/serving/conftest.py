"""These tests run the real engine on the CPU, and Triton's kernels, vLLM's and ours, as compiled code."""

import os

os.environ |= {
    "TRITON_INTERPRET": "0",
    "TRITON_DEFAULT_FP_FUSION": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that a test can look at the scheduler.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}

import pytest
from transformers import AutoModelForCausalLM

import hf_stepquant as sq
from export_demo_model import FAMILIES, export

from ..helpers import ASSETS
from . import cuda_layers  # noqa: F401  It must come before the rest of vLLM.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The demo model as each family, with a 6-bit plan of equal layers."""
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in folders.items():
        export(folder, family)
        model = AutoModelForCausalLM.from_pretrained(folder)
        plan = sq.calibrate(model, ASSETS / "calibration.txt", equal_layers=True, num_samples=8, seq_len=1024)
        sq.attach_to_folder(folder, plan)
    return {family: str(folder) for family, folder in folders.items()}
