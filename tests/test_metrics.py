"""Each metric against its definition."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bifurdgl.train import metrics

NAN = math.nan


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=12))
def test_auc_is_the_share_of_pairs_in_the_right_order(nodes):
    pairs = [(p > n) + (p == n) / 2 for p, a in nodes for n, b in nodes if a and not b]
    expected = pytest.approx(sum(pairs) / len(pairs) if pairs else NAN, nan_ok=True)
    scores, labels = torch.tensor(nodes).T
    # Logits this large would all be ties as probabilities.
    assert metrics.auc(torch.stack([-100.0 * scores, 100.0 * scores], 1), labels) == expected
    assert metrics.auc(scores[:, None].float(), labels[:, None].float()) == expected


def test_scores_of_three_classes():
    logits = torch.eye(4)[[0, 0, 1, 2]]  # the fourth class neither occurs nor is predicted
    truth = torch.tensor([0, 1, 1, 2])
    assert metrics.accuracy(logits, truth) == 0.75
    assert metrics.f1(logits, truth) == pytest.approx((2 / 3 + 2 / 3 + 1) / 3)
    assert metrics.auc(logits, truth) == pytest.approx((5 / 6 + 3 / 4 + 1) / 3)


def test_scores_of_several_labels_skip_unknown_ones():
    logits = torch.tensor([[1.0, 1], [-1, 2], [2, -1]])
    truth = torch.tensor([[1, NAN], [0, 1], [0, 0]])
    assert metrics.accuracy(logits, truth) == 0.8
    assert metrics.f1(logits, truth) == pytest.approx((2 / 3 + 1) / 2)
    assert metrics.auc(logits, truth) == 0.75


def test_scores_of_numbers_skip_unknown_ones():
    guess, truth = torch.tensor([[1.0], [2], [8], [9]]), torch.tensor([[1], [3], [5], [NAN]])
    assert metrics.mae(guess, truth) == pytest.approx(4 / 3)
    assert metrics.rmse(guess, truth) == pytest.approx(math.sqrt(10 / 3))
    assert metrics.r2(guess, truth) == pytest.approx(1 - 10 / 8)
    assert metrics.r2(guess * NAN, truth) == -metrics.mae(guess * NAN, truth) == -math.inf
    assert math.isnan(metrics.r2(guess, torch.full((4, 1), 0.1)))
