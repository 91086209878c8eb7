"""Tests the grammar of `--constraints`."""

import pytest

from tfa_ppo.errors import UserError
from tfa_ppo.training.config.constraints import constraint_list, parse_constraints


@pytest.mark.parametrize(
    ("text", "canonical", "aggregation", "info_key"),
    [
        ("info/final/fill_rate >= 0.98", "info/final/fill_rate>=0.98", "final", "fill_rate"),
        ("info/sum/costs/fuel≤2.5e1", "info/sum/costs/fuel<=25", "sum", "costs/fuel"),
        ("info/queue length<=1e-7", "info/queue length<=1e-07", "mean", "queue length"),
        ("mean_return≥-100", "mean_return>=-100", "return", None),
        ("mean_length<=1_000", "mean_length<=1000", "length", None),
    ],
)
def test_parse_constraints_round_trips(text, canonical, aggregation, info_key):
    (constraint,) = parse_constraints([text])
    assert (constraint.aggregation, constraint.info_key) == (aggregation, info_key)
    assert constraint_list(text) == (canonical,)
    assert parse_constraints(canonical) == (constraint,)


def test_compute_violation_is_positive_beyond_bound():
    lower, upper = parse_constraints("info/level>=2,info/level<=5")
    assert [lower.compute_violation(value) for value in (1, 2, 4)] == [1, 0, -2]
    assert [upper.compute_violation(value) for value in (4, 5, 7)] == [-1, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("info/final/fill_rate", "quotes in a shell"),
        ("info/cost<5", "must be >= or <="),
        ("info/cost=>5", "must be >= or <="),
        ("1<=info/cost<=5", "several operators"),
        ("fill_rate>=0.98", "'fill_rate' must be .*info/final/KEY"),
        ("info/final/>=1", "'info/final/' must be"),
        ("info/cost<=98%", "finite number"),
        ("info/cost<=nan", "finite number"),
        ("info/cost<=1,info/cost<=2", "same side"),
        ("info/cost<=1,info/cost>=2", "no value satisfies"),
    ],
)
def test_parse_constraints_rejects_invalid_text(text, message):
    with pytest.raises(UserError, match=message):
        parse_constraints(text)
