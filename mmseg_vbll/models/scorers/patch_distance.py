"""How unlike the labelled training patches a frozen network's patch is, in three ways."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate, linear, normalize

from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.models.scorers.base import Maps
from mmseg_vbll.models.scorers.fitted import FittedScorer

#: The distance to the nearest training patches, log φᵀSφ, and minus the log-sum-exp of a linear probe.
PATCH_TERMS = ("patch_distance", "patch_variance", "patch_energy")
_NEIGHBOURS = 3
_BANK_PATCHES, _CLASS_PATCHES = 2**14, 1000
_RIDGE = 1e-4
# The temperature of the softmax over cosine similarities that averages the scores of like patches.
_TEMPERATURE = 0.1
_PROBE_STEPS, _PROBE_BATCH = 300, 512


@torch.enable_grad()
def _linear_probe(tokens: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax regression from P×C tokens to P×K class shares."""
    mean, std = tokens.mean(0), tokens.std(0, correction=0) + 1e-3
    layer = torch.nn.Linear(tokens.shape[1], shares.shape[1], device=tokens.device)
    optimizer = torch.optim.AdamW(layer.parameters(), 3e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _PROBE_STEPS)
    for batch in torch.randint(len(tokens), (_PROBE_STEPS, _PROBE_BATCH)):
        optimizer.zero_grad()
        cross_entropy(layer((tokens[batch] - mean) / std), shares[batch]).backward()
        optimizer.step()
        schedule.step()
    return layer.weight / std, layer.bias - layer.weight @ (mean / std)


@MODELS.register_module()
class PatchDistanceScorer(FittedScorer):
    """Gives UnknownScorer the `PATCH_TERMS` of the backbone's last level. It has no map of its own.

    Adding a distance to a logit score follows Galesso, Argus and Brox (2023).
    """

    mean_only = True
    state = ("bank", "covariance", "probe_weight", "probe_bias")
    bank: Tensor
    covariance: Tensor
    probe_weight: Tensor
    probe_bias: Tensor

    @torch.no_grad()
    def fit(self, tokens: Tensor, shares: Tensor) -> None:
        """Learn from P×C tokens of patches with no void pixel, and the P×K share of each class in them."""
        labels = shares.argmax(1).cpu()
        each = min(_CLASS_PATCHES, _BANK_PATCHES // shares.shape[1])
        members = ((labels == label).nonzero()[:, 0] for label in labels.unique())
        bank = normalize(tokens[torch.cat([own[torch.randperm(len(own))[:each]] for own in members])])
        # The posterior covariance of a linear layer on unit-length tokens, shared by all classes.
        precision = (bank.T @ bank).cpu().double() / len(bank) + _RIDGE * torch.eye(bank.shape[1])
        weight, bias = _linear_probe(tokens, shares)
        self.set_state(bank=bank, covariance=precision.inverse().float(), probe_weight=weight, probe_bias=bias)

    def score_window(self, head: Any, levels: Sequence[Tensor], logits: LogitDistribution, maps: Maps) -> Maps:
        with torch.autocast(logits.mean.device.type, enabled=False):
            tokens = levels[-1].float().flatten(2).mT
            unit = normalize(tokens, dim=2)
            distance = 1 - (unit @ self.bank.T).topk(min(_NEIGHBOURS, len(self.bank))).values.mean(2)
            variance = ((unit @ self.covariance) * unit).sum(2).log()
            energy = -linear(tokens, self.probe_weight, self.probe_bias).logsumexp(2)
            # An object's patches resemble each other, so this evens out its score and keeps its outline.
            scores = (unit @ unit.mT / _TEMPERATURE).softmax(2) @ torch.stack([distance, variance, energy], dim=2)
            coarse = scores.mT.unflatten(2, levels[-1].shape[2:])
            fine = interpolate(coarse, logits.mean.shape[2:], mode="bilinear", align_corners=head.align_corners)
        return dict(zip(PATCH_TERMS, fine.unbind(1), strict=True))
