import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import hf_stepquant as sq
from hf_stepquant.plan.card import with_section

from ..helpers import mixed_plan
from ..tiny import tiny_model


@pytest.fixture(scope="module")
def plan():
    return mixed_plan(tiny_model("qwen3_next"), "readout")


def test_a_new_card_describes_the_plan_and_claims_no_run(plan):
    card = ModelCard(with_section(None, plan, "user/plan", "maker/model"))
    assert (card.data.base_model, card.data.tags) == ("maker/model", ["stepquant"])
    for expected in (f"{plan.bits_per_value:.2f}", "readout", '{"plan": "user/plan"}', "No evaluation"):
        assert expected in card.text


@pytest.mark.parametrize(
    "old",
    [b"---\nlicense: mit # mine\n---\n# Mine\n{{ x }}", b"\xef\xbb\xbf# Mine\r\n\r\nText\r\n", b"Caf\xe9\n"],
    ids=["metadata", "windows", "not utf-8"],
)
def test_an_existing_card_keeps_its_text_and_gets_one_section(plan, tmp_path, old):
    (card := tmp_path / "README.md").write_bytes(old)
    plan.save_pretrained(tmp_path)
    card.write_bytes(card.read_bytes() + b"Added later")
    plan.with_evaluation({"KL": "0.125"}).save_pretrained(tmp_path)
    content = card.read_bytes()
    assert content.startswith(old) and content.endswith(b"Added later")
    assert content.count(b"## STEPQuant plan") == content.count(b"| KL | 0.125 |") == 1
    assert sq.QuantPlan.from_pretrained(tmp_path).evaluation == {"KL": "0.125"}


def test_a_users_text_stays_text(plan):
    text = '<img src=x> | [a](b) **c** `d` {{ 7 * 7 }} <!-- end of stepquant --> ")'
    card = with_section(None, plan.with_evaluation({"Data": text}), "user/plan", text)
    cells = [token.children for token in MarkdownIt("js-default", {"html": True}).parse(card) if token.children]
    assert [[part.type for part in cell] for cell in cells if cell[0].content == text] == [["text"], ["text"]]
    assert ModelCard(card).data.base_model is None
    assert 'from_pretrained("path/to/the/base/model")' in card
