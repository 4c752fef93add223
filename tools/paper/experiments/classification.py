"""The priors and the scores of table 3."""

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from mmseg_vbll.evaluation.scores import sample_calibration_error

# Appendix E.2.2. It gives none for VBLL, which keeps its defaults.
PRIORS = {
    "vbll": dict(prior_scale=1.0),
    "t-vbll": dict(prior_scale=1.0, wishart_scale=10.0),
    "het-vbll": dict(prior_scale=10.0, noise_prior_scale=0.01),
}


def scores(log_probs: Tensor, labels: Tensor, unseen_log_probs: Tensor) -> list[float]:
    """Accuracy in percent, ECE, NLL, and the AUROC with which the largest probability finds unseen classes."""
    confidence, winners = log_probs.exp().max(1)
    correct = (winners == labels).float()
    ece = sample_calibration_error(correct.numpy(), confidence.numpy())
    # The other classes' share keeps apart probabilities that round to 1.
    doubt = torch.cat([log_probs, unseen_log_probs]).sort(1).values[:, :-1].logsumexp(1)
    auroc = roc_auc_score(torch.arange(len(doubt)) >= len(labels), doubt)
    return [100 * float(correct.mean()), float(ece), -float(log_probs.gather(1, labels[:, None]).mean()), auroc]
