"""A short, seeded form of `scripts/measure_stability.py`."""

import pytest

from measure_stability import CASES, relative_errors

pytestmark = pytest.mark.slow

# Nothing in these contracts an error, so it goes on rising towards its bound long after this test ends.
UNDAMPED = {"no decay, β 0.001", "no decay, β 2", "no decay, one key", "a row and a column × 1000"}


@pytest.fixture(scope="module", params=["gdn", "kda"])
def errors(request):
    """For each case, `[3 budgets, 513 samples]`. Several heads, since the error of one wanders for long, and many
    where they have one key, since a state of rank 1 wanders furthest."""
    result = {}
    for heads, cases in ((3, [case for case in CASES if case != "one key"]), (24, ["one key"])):
        errors = relative_errors(request.param, [3, 4, 6], 8192, "cpu", samples=512, heads=heads, cases=cases)
        result.update(zip(cases, errors.unbind(1), strict=True))
    return result


@pytest.mark.parametrize("case", CASES)
def test_the_error_is_bounded_and_stops_growing(errors, case):
    # A state that has lost everything, and is no longer than the true one, is off by at most √2.
    assert (errors[case] < 2**0.5).all()
    if case not in UNDAMPED:
        # Medians, because the ratio leaps whenever a state of low rank passes close to zero.
        second, last = (errors[case][:, part].median(1).values for part in (slice(129, 257), slice(385, None)))
        assert (last <= 1.25 * second).all()


@pytest.mark.parametrize("case", ["no decay, β 0", "log decay -1e-5, β 0"])
def test_a_quiet_head_keeps_the_error_of_its_first_packing(errors, case):
    assert (errors[case][:, -1] <= 1.01 * errors[case][:, 0]).all()


def test_a_zero_state_has_no_error(errors):
    assert not errors["zero state"].any()
