import math

import evaluate
import pytest
from scipy import stats

from hf_stepquant.evaluation.metrics import KLDivergence, Perplexity, TopTokenAgreement


def test_the_interval_is_students_t_over_sequences():
    metric = KLDivergence()
    assert isinstance(metric, evaluate.Metric)
    metric.add_batch(divergences=[[3.0, 5.0], [5.0, 5.0]])
    metric.add(divergences=[6.0, 6.0])
    result = metric.compute()
    assert result["value"] == 5
    assert result["interval"] == pytest.approx(tuple(stats.ttest_1samp([4, 5, 6], 0).confidence_interval()))


def test_one_sequence_has_no_interval():
    assert Perplexity().compute(losses=[[math.log(2), math.log(8)]]) == {"value": pytest.approx(4), "interval": None}


def test_agreement_stays_a_share():
    result = TopTokenAgreement().compute(predictions=[[1, 2], [3, 4]], references=[[1, 2], [3, 5]])
    assert result == {"value": 0.75, "interval": [0, 1]}
