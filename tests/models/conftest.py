import pytest

import hf_stepquant as sq

from ..helpers import mixed_plan
from .tiny import tiny_model


@pytest.fixture(params=["qwen3_next", "kimi_linear", "nemotron_h"])
def model(request):
    return tiny_model(request.param)


@pytest.fixture(params=["readout", "paper"])
def planned(model, request):
    """Every rule with both methods. The readout plan has a window of 3."""
    sq.attach(model, mixed_plan(model, request.param))
    return model
