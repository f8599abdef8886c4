"""These tests run the real engine on the CPU, and Triton's kernels, vLLM's and ours, as compiled code."""

import multiprocessing
import os
from unittest import mock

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
    "NUMBA_NUM_THREADS": "1",  # Otherwise the n-gram drafter leaves OpenMP with a thread for every core, busy or not.
}

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_stepquant as sq
from export_demo_model import FAMILIES, export

from ..helpers import ASSETS
from . import cuda_layers  # noqa: F401  It must come before the rest of vLLM.


def _through_fp32(function):
    def widened(*arguments, **options):
        def widen(x):
            return x.float() if isinstance(x, torch.Tensor) else x

        result = function(*map(widen, arguments), **{name: widen(x) for name, x in options.items()})
        return result.to(arguments[0].dtype)

    return widened


# Without BF16 instructions, torch takes up to ten times as long for the same sums in FP32 and one rounding.
if not torch.cpu._is_avx512_bf16_supported():
    for name in ("linear", "conv1d"):
        setattr(torch.nn.functional, name, _through_fp32(getattr(torch.nn.functional, name)))


@pytest.fixture(scope="session", autouse=True)
def fewer_imports():
    """vLLM starts a new Python to inspect each model class, and one for each worker. Each would import vLLM again.

    Here the workers are forked from a process that has imported only vLLM, so each must still load the plugin.
    """
    workers = multiprocessing.get_context("forkserver")
    workers.set_forkserver_preload(["vllm.v1.executor.multiproc_executor", "vllm.v1.worker.cpu_worker"])
    with (
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
        mock.patch("vllm.v1.executor.multiproc_executor.get_mp_context", return_value=workers),
    ):
        yield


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
