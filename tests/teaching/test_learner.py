"""The learner and its questions, against autograd, scikit-learn and their definitions."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

from mmseg_vbll.teaching.accuracy import interval
from mmseg_vbll.teaching.images import cut
from mmseg_vbll.teaching.learner import Prior, Widths, fit_learner
from mmseg_vbll.teaching.questions import hessian_products, most_helpful, most_unfamiliar

WIDTHS = Widths(1, 3, 5)


def fitted(classes, count=60, seed=0, start=None):
    torch.manual_seed(seed)
    rows, weights = 4 + 2 * torch.randn(count, WIDTHS.features), 0.5 + torch.rand(count)
    labels = (rows[:, :classes] + 2 * torch.randn(count, classes)).argmax(1)
    prior = Prior.of(WIDTHS, rows, torch.ones(classes, dtype=torch.bool))
    return fit_learner(prior, rows, torch.eye(classes)[labels], weights, start), rows, labels, weights


@pytest.mark.parametrize("warm", [False, True])
def test_the_mode_is_that_of_scikit_learn_from_any_start(warm):
    learner, rows, labels, weights = fitted(3, start=fitted(3, seed=1)[0] if warm else None)
    design = learner.prior.design(rows).double()
    other = LogisticRegression(fit_intercept=False, tol=1e-9).fit(design, labels, weights.double().numpy())
    assert np.allclose(learner.logits(rows).softmax(1), other.predict_proba(design), atol=0.01)


def test_with_two_classes_the_covariance_is_the_inverse_of_the_whole_hessian():
    learner, rows, labels, weights = fitted(2)
    design = learner.prior.design(rows)

    def loss(flat):
        losses = torch.nn.functional.cross_entropy(design @ flat.view(-1, 2), labels, reduction="none")
        return weights @ losses + flat.square().sum() / 2

    covariance = torch.autograd.functional.hessian(loss, learner.mean.flatten()).inverse()
    difference = torch.kron(design, torch.tensor([[1.0, -1.0]]))
    variances = learner.whitened(rows).square().sum(1)
    assert torch.allclose(2 * variances, (difference @ covariance * difference).sum(1), rtol=1e-3)
    weight, bias = learner.deviations(20_000)
    assert torch.allclose((rows @ weight.T + bias).square().mean(1), variances, rtol=0.06)


def test_hessian_products_are_traces():
    probs = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).softmax(1)
    hessians = torch.diag_embed(probs) - probs[:, :, None] * probs[:, None]
    assert torch.allclose(hessian_products(probs), torch.einsum("iab,jba->ij", hessians, hessians), atol=1e-6)


def clusters(*sizes):
    """Rows around one axis of the tokens for each size, and each row's cluster."""
    torch.manual_seed(0)
    members = torch.repeat_interleave(torch.tensor(sizes))
    return torch.eye(WIDTHS.features)[WIDTHS.filters + members] + 0.02 * torch.randn(len(members), 8), members


def test_questions_go_to_a_large_unlabelled_group_and_leave_it_if_the_user_cannot_tell():
    rows, members = clusters(100, 100, 60, 15, 1)
    rows[:, : WIDTHS.filters] = 0
    prior, labelled = Prior.of(WIDTHS, rows, torch.ones(2, dtype=torch.bool)), torch.arange(0, 200, 5)
    learner = fit_learner(prior, rows[labelled], torch.eye(2)[members[labelled]], torch.ones(40))
    first = most_helpful(learner, rows, rows[:0], torch.Generator().manual_seed(0))
    second = most_helpful(learner, rows, rows[[first]], torch.Generator().manual_seed(0))
    assert (members[first], members[second]) == (2, 3)
    tokens = WIDTHS.unit_tokens(rows)
    assert members[most_unfamiliar(tokens, tokens[labelled])] == 2
    assert members[most_unfamiliar(tokens, tokens[[*labelled, first]])] == 3


@pytest.mark.parametrize("right", [0, 1, 17, 20])
def test_the_interval_is_scipys(right):
    assert interval(right, 20) == pytest.approx(tuple(binomtest(right, 20).proportion_ci()))


def test_parts_cover_each_pixel_once_and_fit_the_window():
    random = np.random.default_rng(0)
    for _ in range(100):
        size, window = tuple(random.integers(32, 400, 2).tolist()), random.uniform(40, 200)
        parts, covered = cut("a.tif", size, window), np.zeros(size)
        for part in parts:
            top, left, bottom, right = part.box
            covered[top:bottom, left:right] += 1
            assert max(part.size) <= (window + 1 if len(parts) > 1 else 2 * window)
        assert (covered == 1).all() and len({part.name for part in parts}) == len(parts)
