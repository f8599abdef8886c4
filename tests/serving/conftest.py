"""These tests run the real engine on the CPU. Its Triton kernels, which it would replace by stubs, are interpreted."""

import os

os.environ |= {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that a test can look at the scheduler.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}

import pytest
import triton
import triton.language
import vllm.triton_utils
from transformers import AutoModelForCausalLM
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import hf_stepquant as sq
from export_demo_model import FAMILIES, export

from ..helpers import ASSETS

vllm.triton_utils.triton, vllm.triton_utils.tl = triton, triton.language

# The interpreter gives a comparison the type of its operands, and then refuses a scalar one as part of a mask.
_binary_op = InterpreterBuilder.binary_op


def _typed_binary_op(*arguments):
    result = _binary_op(*arguments)
    return TensorHandle(result.data, triton.language.int1) if result.data.dtype == bool else result


InterpreterBuilder.binary_op = _typed_binary_op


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
