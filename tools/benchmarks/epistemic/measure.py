"""The true epistemic entropy, which is the disagreement of models from disjoint images, and their estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import entr
from scipy.stats import spearmanr

from epistemic.data_sets import VOID, Example
from mmseg_vbll.apis import Inferencer
from quality.networks import Network

_THIN = (slice(1, None, 4),) * 2


@dataclass(frozen=True)
class Outputs:
    """A model's K×P `probs` and its maps at P labelled test pixels."""

    labels: np.ndarray
    probs: np.ndarray
    total: np.ndarray
    epistemic: np.ndarray

    @property
    def nll(self) -> float:
        return float(-np.log(np.take_along_axis(self.probs, self.labels[None], 0).clip(1e-30)).mean())


def outputs_of(network: Network, test: Sequence[Example]) -> Outputs:
    """At every fourth row and column. They are kept beside the checkpoint."""
    path = network.checkpoint.with_suffix(".npz")
    if not path.exists():
        model, parts = Inferencer(network.config, network.checkpoint, scale=1), []
        for example in test:
            maps = model(np.asarray(example.picture), probs=True) | dict(labels=example.labels.astype(int))
            labelled = example.labels[_THIN] != VOID
            parts.append(
                [maps[name][(..., *_THIN)][..., labelled] for name in ("labels", "probs", "total", "epistemic")]
            )
        np.savez(path, *(np.concatenate(values, axis=-1) for values in zip(*parts, strict=True)))
    with np.load(path) as stored:
        return Outputs(*stored.values())


def true_epistemic(models: Sequence[Outputs]) -> np.ndarray:
    """The mutual information among their predictions, corrected for their number."""
    probs = np.stack([model.probs for model in models]).astype(float)
    information = entr(probs.mean(0)).sum(0) - entr(probs).sum(1).mean(0)
    return information.clip(0) * len(models) / (len(models) - 1)


HEADER = [
    "Truth, nats",
    "Map, nats",
    "Map ÷ truth",
    "Each model",
    "Spearman",
    "Of entropy",
    "Error ÷ baseline's",
    "NLL",
]


def comparison(models: Sequence[Outputs]) -> list[str]:
    """The baseline is total entropy times the constant with the least squared error against the truth."""
    truth = true_epistemic(models)
    epistemic, total = (np.stack([getattr(model, name) for model in models]) for name in ("epistemic", "total"))
    baseline = total * (total * truth).sum() / np.square(total).sum()
    error, baseline_error = (np.sqrt(np.square(estimate - truth).mean()) for estimate in (epistemic, baseline))
    ratios = epistemic.mean(1) / truth.mean()
    return [
        f"{truth.mean():.3f}",
        f"{epistemic.mean():.3f}",
        f"{ratios.mean():.2f}",
        f"{ratios.min():.2f}–{ratios.max():.2f}",
        *(f"{np.mean([spearmanr(row, truth).statistic for row in maps]):.2f}" for maps in (epistemic, total)),
        f"{error / baseline_error:.3f}",
        f"{np.mean([model.nll for model in models]):.3f}",
    ]
