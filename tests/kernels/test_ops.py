import json
import logging
import os
import sys

import pytest
import torch

import hf_stepquant_kernels as kernels
from hf_stepquant_kernels import Geometry, backends
from hf_stepquant_kernels.selftest import make_layout, make_state, make_token

from ..helpers import ROOT, run_python

GEOMETRY = Geometry("gdn", 4, 2, 16, 24)


@pytest.fixture
def layout():
    return make_layout(GEOMETRY, "readout", window=2)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["pack", "unpack", "step", "flush", "decode"])
def test_operators_match_their_schemas_and_shape_functions(layout, backend, name):
    state = make_state(GEOMETRY)
    pages = kernels.pack(state, layout, backend)
    scratch, token = kernels.new_scratch(pages, layout).zero_(), make_token(GEOMETRY)
    arguments = {"pack": [state], "unpack": [pages], "flush": [pages, scratch]}.get(name, [pages, scratch, *token])
    operator = getattr(torch.ops.hf_stepquant, name).default
    results = torch.library.opcheck(operator, (list(layout.spec), *layout[1:], backend, *arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_tensors_that_kernels_would_overrun_are_refused(layout):
    pages = kernels.pack(make_state(GEOMETRY), layout, "cpu")
    scratch, token = kernels.new_scratch(pages, layout), make_token(GEOMETRY)
    for arguments, name in [
        ((pages[:, :-4], scratch, token), "pages"),
        ((pages, scratch[:1], token), "scratch"),
        ((pages, scratch, make_token(GEOMETRY, batch=1)), "query"),
        ((pages, scratch, token._replace(value=token.value[..., :8])), "value"),
        ((pages, scratch, token._replace(beta=token.beta.double())), "beta"),
    ]:
        with pytest.raises(ValueError, match=f"needs {name} of shape"):
            kernels.decode(*arguments, layout, "cpu")


def test_auto_says_once_why_it_falls_back(caplog):
    backends.choose_backend.cache_clear()
    with caplog.at_level(logging.WARNING, "hf_stepquant"):
        chosen = [kernels.choose_backend("auto", torch.device(name)) for name in ("cpu", "meta", "meta")]
    assert chosen == ["cpu", "reference", "reference"]
    assert len(caplog.records) == 1
    assert "needs a CUDA device" in caplog.text


def test_a_named_backend_never_falls_back():
    with pytest.raises(ValueError, match="'cpu' backend cannot run on meta"):
        kernels.choose_backend("cpu", torch.device("meta"))


def test_cpu_kernels_are_cached_leave_torch_its_threads_and_need_no_transformers(layout):
    kernels.pack(make_state(GEOMETRY), layout, "cpu")
    code = """
import sys, torch, hf_stepquant_kernels as kernels
torch.set_num_threads(1)
layout = kernels.build_layout(kernels.Geometry("gdn", 1, 1, 8, 8), torch.full((1, 8), 4), method="paper")
kernels.pack(torch.ones(1, 1, 8, 8), layout, "cpu")
assert torch.get_num_threads() == 1 and "transformers" not in sys.modules
"""
    assert "Compiling" not in run_python("-c", code).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize(
    ("geometries", "dtype"),
    [
        (["odd"], "float32"),
        pytest.param(["odd", "largest"], "float16", marks=pytest.mark.slow),
        pytest.param(["qwen3.8-27b", "kimi-linear-48b", "olmo-hybrid"], "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_each_triton_kernel_compiles_ahead_of_time(geometries, dtype):
    script, environment = ROOT / "scripts" / "compile_triton.py", {**os.environ, "TRITON_INTERPRET": "0"}
    report = run_python(script, "--json", "--dtype", dtype, "--geometries", *geometries, env=environment).stdout
    cases = [json.loads(line) for line in report.splitlines()]
    assert [(case["target"], case["geometry"], case["method"]) for case in cases] == [
        (target, geometry, method)
        for target in ("sm_80", "sm_90")
        for geometry in geometries
        for method in kernels.METHODS
    ]
    for case in cases:
        assert list(case["operations"]) == ["pack", "unpack", "step", "flush"]
        assert all(each["registers"] > 0 and each["shared_bytes"] < 96 * 1024 for each in case["operations"].values())
