"""Scorers, which compute every map but the entropies and the confidence: the base classes, and those built in."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate, linear, normalize

from mmseg_vbll.decisions import HeldOut
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.functional import LogitDistribution, Prediction
from mmseg_vbll.maps import MAPS, MapSpec, register_maps

#: Tensors by name, each with one value for a pixel: N×H×W.
Maps = dict[str, Tensor]


class Scorer(nn.Module):
    """Computes named maps. Set `maps`, and override the methods whose inputs you need.

    The three methods run in order, and each returns maps to add or to replace. What the first two return is
    resampled bilinearly to the image's pixels. A name that is not in `maps` is dropped at the end.
    """

    maps: ClassVar[tuple[MapSpec, ...]] = ()
    #: Set this if `score_window` and `score_pixels` read only the `mean` of their logits. It is faster.
    mean_only: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_maps(*cls.maps)

    def is_ready(self, head: Any) -> bool:
        """Return False to leave the scorer out, as when it has not been fitted."""
        return True

    def score_features(self, head: Any, features: Tensor, logits: LogitDistribution) -> Maps:
        """Score the last layer's N×C×h×w input and its output, a block of rows at a time."""
        return {}

    def score_window(self, head: Any, levels: Sequence[Tensor], logits: LogitDistribution, maps: Maps) -> Maps:
        """Score whole windows, given the backbone's outputs and the maps so far. Return the logits' N×h×w."""
        return {}

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        """Score values at the image's resolution. The pixels come in blocks, in any arrangement."""
        return {}


def build_scorer_for(name: str) -> Scorer:
    """Build the registered scorer that gives this map, with its default settings."""
    kinds = [kind for kind in MODELS.module_dict.values() if isinstance(kind, type) and issubclass(kind, Scorer)]
    by_name = {spec.name: kind for kind in kinds for spec in kind.maps}
    if name not in by_name:
        raise ConfigError(f"No scorer gives a map named {name!r}. Choose from {', '.join(by_name)}.")
    return by_name[name]()


class FittedScorer(Scorer):
    """A scorer that learns tensors from data.

    Its buffers exist only once it is fitted or loaded, so a checkpoint may lack them or give them any size.
    """

    #: The names of the buffers.
    state: ClassVar[tuple[str, ...]]
    #: The version of their meaning, which checkpoints store beside them.
    version: ClassVar[int] = 1
    format_version: Tensor | None
    _on_device: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_on_device", torch.empty(0), persistent=False)
        self.reset()

    def reset(self) -> None:
        """Forget what was fitted."""
        for name in (*self.state, "format_version"):
            self.register_buffer(name, None)

    def set_state(self, **tensors: Tensor) -> None:
        for name, values in (dict(format_version=torch.tensor(self.version)) | tensors).items():
            self.register_buffer(name, values.detach().to(self._on_device.device, copy=True))

    def is_ready(self, head: Any) -> bool:
        return self.format_version is not None

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        self.reset()
        version = state_dict.get(f"{prefix}format_version")
        if version is not None:
            if version > self.version or any(prefix + name not in state_dict for name in self.state):
                raise CheckpointError(
                    f"The checkpoint's {type(self).__name__} is incomplete, or newer than format {self.version}. "
                    "Upgrade mmseg-vbll."
                )
            self.set_state(**{name: state_dict[prefix + name] for name in self.state})
        super()._load_from_state_dict(state_dict, prefix, *args)


@MODELS.register_module()
class MaxLogitScorer(Scorer):
    """Gives `max_logit`, the largest mean logit of each pixel."""

    maps = (MapSpec("max_logit", "Max logit", "logit", "cividis_r", low_is_uncertain=True),)
    mean_only = True

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        return dict(max_logit=logits.mean.amax(1))


@MODELS.register_module()
class NoveltyScorer(Scorer):
    """Gives `novelty`: how far a pixel's features lie from those of the training pixels.

    The statistics are stored in the decode head, which refits them in training.
    """

    maps = (MAPS["novelty"],)
    mean_only = True

    def is_ready(self, head: Any) -> bool:
        return head.novelty.is_fitted

    def score_features(self, head: Any, features: Tensor, logits: LogitDistribution) -> Maps:
        return dict(novelty=head.novelty.of_last_layer(features, logits.mean)[:, 0])

    def score_window(self, head: Any, levels: Sequence[Tensor], logits: LogitDistribution, maps: Maps) -> Maps:
        return dict(novelty=head.novelty(maps["novelty"][:, None], head.levels(levels), head.align_corners)[:, 0])


#: log φᵀSφ of a Bayesian linear layer on the tokens. It shapes the epistemic map too.
PATCH_VARIANCE = "patch_variance"
#: The distance to the nearest training patches, that variance, and minus the log-sum-exp of a linear probe.
PATCH_TERMS = ("patch_distance", PATCH_VARIANCE, "patch_energy")
_NEIGHBOURS = 3
_BANK_PATCHES, _CLASS_PATCHES = 2**14, 1000
_RIDGE = 1e-4
# The temperature of the softmax over cosine similarities that averages the scores of similar patches.
_TEMPERATURE = 0.1
_PROBE_STEPS, _PROBE_BATCH = 300, 512


@torch.enable_grad()
def _linear_probe(tokens: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a softmax regression from P×C tokens to P×K class shares."""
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
    """Measures how unlike the training patches each token of the backbone's last level is.

    It has no map of its own, and gives its `PATCH_TERMS` to UnknownScorer.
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
        per_class = min(_CLASS_PATCHES, _BANK_PATCHES // shares.shape[1])
        members = ((labels == label).nonzero()[:, 0] for label in labels.unique())
        bank = normalize(tokens[torch.cat([rows[torch.randperm(len(rows))[:per_class]] for rows in members])])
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


# The terms that are added up, without and with a frozen network. A checkpoint has a weight for each of both.
_PLAIN_TERMS, _FROZEN_TERMS = ("negative_max_logit", "novelty"), ("total", *PATCH_TERMS)
_TERMS = (*_PLAIN_TERMS, *_FROZEN_TERMS)
# The values of the map at which the sum's quantiles are stored. The last segment is extrapolated.
_LEVELS = (0.0, 0.1, 0.3, 0.6, 1.0, 1.5, 2.0, 3.0)


def _term(name: str, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Tensor:
    if name == "negative_max_logit":
        return -logits.mean.amax(1)
    if name != "total" and name not in maps:
        raise ConfigError(
            f"The checkpoint's `unknown` map needs {name}, which no scorer of this config gives. "
            "Put back the `scorers` that `fit` wrote, and add your own to that list."
        )
    return prediction.total if name == "total" else maps[name]


@MODELS.register_module()
class UnknownScorer(FittedScorer):
    """Gives `unknown`: the evidence for things of no known class, as a false-alarm rate.

    It is a sum of standardised terms, scaled to exceed t on a share of 10^−t of the known held-out pixels.
    """

    maps = (MapSpec("unknown", "Unknown", "−log₁₀ of the false-alarm rate", "inferno", 0, 4),)
    mean_only = True
    state = ("weights", "quantiles")
    weights: Tensor
    quantiles: Tensor

    def set_state(self, **tensors: Tensor) -> None:
        super().set_state(**tensors)
        # As numbers, so that prediction neither waits for the device nor branches on a tensor.
        weights, quantiles = self.weights.tolist(), self.quantiles.tolist()
        self.term_weights = {name: weight for name, weight in zip(_TERMS, weights, strict=True) if weight}
        #: The start, length and slope of each straight piece of the scale.
        self.segments = tuple(
            (low, math.inf if top == _LEVELS[-1] else high - low, (top - bottom) / (high - low))
            for (low, high), (bottom, top) in zip(pairwise(quantiles), pairwise(_LEVELS), strict=True)
        )

    @torch.no_grad()
    def fit(self, logits: LogitDistribution, prediction: Prediction, maps: Maps, areas: Tensor) -> None:
        """Learn from the outputs at P held-out pixels of known classes, each of which stands for `areas`."""
        areas = areas.cpu().double() / areas.sum().cpu()
        weights, scores = torch.zeros(len(_TERMS)), torch.zeros_like(areas)
        plain = [name for name in _PLAIN_TERMS if name != "novelty" or name in maps]
        for name in _FROZEN_TERMS if PATCH_TERMS[0] in maps else plain:
            values = _term(name, logits, prediction, maps).cpu().double()
            mean = areas @ values
            std = (areas @ (values - mean).square()).sqrt()
            # A term that barely varies would be all rounding error once standardised.
            if std > 1e-3 * mean.abs() + 1e-9:
                weights[_TERMS.index(name)] = 1 / std
                scores += values / std
        scores, order = scores.sort(descending=True)
        rates = 10 ** -torch.tensor(_LEVELS, dtype=torch.float64)
        places = torch.searchsorted(areas[order].cumsum(0), rates).clamp(max=len(scores) - 1)
        # Ties, as in a blank border, would leave a step of no width.
        self.set_state(weights=weights, quantiles=scores[places].float() + 1e-3 * torch.arange(len(_LEVELS)))

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        score = torch.zeros_like(prediction.total)
        for name, weight in self.term_weights.items():
            score = score.add(_term(name, logits, prediction, maps), alpha=weight)
        unknown = torch.zeros_like(score)
        for start, length, slope in self.segments:
            unknown = unknown.add((score - start).clamp(0.0, length if length < math.inf else None), alpha=slope)
        return dict(unknown=unknown)


class FamiliarityScorer(FittedScorer):
    """Stores `HeldOut`, which `unfamiliar` and `expected_dice` compare a new image with. It has no map."""

    mean_only = True
    state = HeldOut._fields
    unfamiliarity: Tensor
    absent: Tensor


def held_out_of(model: nn.Module) -> HeldOut:
    """Return what the model stores of its held-out images, or the defaults if it had none."""
    for module in model.modules():
        if isinstance(module, FamiliarityScorer) and module.is_ready(None):
            return HeldOut(module.unfamiliarity.tolist(), module.absent.tolist())
    return HeldOut()


class PosteriorWidth(FittedScorer):
    """Holds the `factor` of `functional.width`, which gives the epistemic map its size."""

    state = ("factor",)
    factor: Tensor
