import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..helpers import ASSETS


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(ASSETS / "gdn")


@pytest.fixture(scope="module")
def continuation(model):
    """The model's greedy text after a prompt, with the FP32 state."""
    tokenizer = AutoTokenizer.from_pretrained(ASSETS / "gdn")

    def generate(prompt, tokens):
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return tokenizer.decode(output[0, inputs.input_ids.shape[1] :])

    return generate
