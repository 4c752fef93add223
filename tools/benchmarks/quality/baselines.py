"""What a user can do without this package. Each takes an image's batch, and returns the fields of its sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout2d, interpolate, normalize

from mmseg_vbll.functional.numerics import fast_argmax

Method = Callable[[dict[str, Any]], dict[str, Tensor]]
#: An image's batch, and its H×W mask.
Frame = tuple[dict[str, Any], Tensor]

_PASSES = 20


def _features(model: Any, batch: dict[str, Any]) -> Tensor:
    seen: list[Tensor] = []
    with model.decode_head.conv_seg.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(batch["inputs"])
    return seen[0]


def _enlarged(values: Tensor, batch: dict[str, Any]) -> Tensor:
    """In mmseg's two steps."""
    values = interpolate(values, batch["inputs"].shape[2:], mode="bilinear")
    return interpolate(values, batch["data_samples"][0].ori_shape, mode="bilinear")[0]


def _plain(logits: Tensor) -> dict[str, Tensor]:
    return dict(seg_logits=logits, pred_sem_seg=fast_argmax(logits[None]))


def _mixture(members: Sequence[Tensor]) -> dict[str, Tensor]:
    """The mean of the members' probabilities, its entropy, and the mutual information."""
    probs = [logits.softmax(0) for logits in members]
    mean = torch.stack(probs).mean(0).clamp(min=1e-30)
    total, *each = (-(values * values.clamp(min=1e-30).log()).sum(0, keepdim=True) for values in (mean, *probs))
    aleatoric = torch.stack(each).mean(0)
    return _plain(mean.log()) | dict(
        total_entropy=total, aleatoric_entropy=aleatoric, epistemic_entropy=total - aleatoric
    )


def feature_grid(model: Any, frames: Sequence[Frame]) -> tuple[Tensor, Tensor]:
    """N×C×h×w features, and the N×h×w labels under them."""
    features = torch.cat([_features(model, batch) for batch, _ in frames])
    masks = torch.stack([mask for _, mask in frames])[:, None].float()
    return features, interpolate(masks, features.shape[2:], mode="nearest-exact")[:, 0].long()


def _nll(logits: Tensor, labels: Tensor) -> float:
    return float(cross_entropy(logits, labels.masked_fill(labels >= logits.shape[1], -100)))


def softmax(model: Any, temperature: float = 1.0) -> Method:
    return lambda batch: _plain(_enlarged(model(batch["inputs"]) / temperature, batch))


def temperature_for(val: Sequence[tuple[Tensor, Tensor]]) -> float:
    """The temperature with the lowest NLL, from each image's K×H×W logits and its mask."""
    logits = torch.cat([own.flatten(1) for own, _ in val], dim=1)[None]
    labels = torch.cat([mask.flatten() for _, mask in val])[None].long()
    return float(minimize_scalar(lambda t: _nll(logits / t, labels), bounds=(0.3, 4), options=dict(xatol=0.005)).x)


def mc_dropout(model: Any, rate: float) -> Method:
    """The network's only dropout comes just before its last layer, so the passes share all the rest."""

    def method(batch: dict[str, Any]) -> dict[str, Tensor]:
        features, layer = _features(model, batch), model.decode_head.conv_seg
        return _mixture([_enlarged(layer(dropout2d(features, rate)), batch) for _ in range(_PASSES)])

    return method


def best_dropout_rate(model: Any, val: tuple[Tensor, Tensor]) -> float:
    def nll(rate: float) -> float:
        passes = [model.decode_head.conv_seg(dropout2d(val[0], rate)).softmax(1) for _ in range(_PASSES)]
        return _nll(torch.stack(passes).mean(0).log(), val[1])

    return min((0.05, 0.1, 0.2, 0.3, 0.5), key=nll)


def ensemble(models: Sequence[Any]) -> Method:
    return lambda batch: _mixture([softmax(model)(batch)["seg_logits"] for model in models])


class Mahalanobis:
    """The distance of the last layer's features to the nearest class mean, under one dense covariance."""

    def __init__(self, train: tuple[Tensor, Tensor], classes: int, unit_length: bool, ridge: float) -> None:
        self.unit_length, self.ridge = unit_length, ridge
        rows, labels = self._rows(train[0])[train[1] < classes], train[1][train[1] < classes]
        means = torch.stack([rows[labels == index].mean(0) for index in labels.unique()])
        covariance = (rows - means[labels.unique(return_inverse=True)[1]]).T.cov()
        covariance += ridge * covariance.diag().mean() * torch.eye(len(covariance))
        self._whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        self._means = means @ self._whitening

    def _rows(self, features: Tensor) -> Tensor:
        return (normalize(features) if self.unit_length else features).movedim(1, -1)

    def __call__(self, features: Tensor) -> Tensor:
        return torch.cdist(self._rows(features) @ self._whitening, self._means[None, None]).amin(-1)


def best_mahalanobis(
    train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor], classes: int, unknown_ids: Sequence[int]
) -> Mahalanobis:
    """It is tuned on the very classes that it must find, which this package's defaults were not."""
    unknown = torch.isin(val[1], torch.tensor(unknown_ids))
    scored = unknown | (val[1] < classes)
    options = (Mahalanobis(train, classes, unit, ridge) for unit in (False, True) for ridge in (0.001, 0.03, 1))
    return max(options, key=lambda distance: roc_auc_score(unknown[scored], distance(val[0])[scored]))


def mahalanobis(model: Any, distance: Mahalanobis) -> Method:
    def method(batch: dict[str, Any]) -> dict[str, Tensor]:
        features = _features(model, batch)
        both = _enlarged(
            torch.cat([model.decode_head.conv_seg(features), distance(features)[:, None]], dim=1), batch
        )
        return _plain(both[:-1]) | dict(novelty=both[-1:])

    return method
