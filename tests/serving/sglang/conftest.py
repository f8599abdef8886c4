"""These tests run the real engine on the CPU. `ptx_platform` says how."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]  # Importing `helpers` this early would start Triton as an interpreter.

PATHS = [str(Path(__file__).parent / "plugins"), str(ROOT)]
sys.path += PATHS
os.environ |= {
    "PYTHONPATH": os.pathsep.join([*PATHS, *filter(None, [os.environ.get("PYTHONPATH")])]),
    "SGLANG_PLATFORM": "ptx",
    "SGLANG_MAMBA_CONV_DTYPE": "float16",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "MC_FORCE_TCP": "1",
    "DO_NOT_TRACK": "1",
    "TRITON_INTERPRET": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
torch.set_num_threads(1)  # The engines are forked from this process.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for each family. Its plan has 12 bits, and the one in `narrow` has 6."""
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([sys.executable, "-m", f"{__package__}.models", folder], check=True, cwd=ROOT)
    return folder
