"""Score every method on CamVid, with pedestrians and bicyclists left out of training."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from PIL import Image

from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.evaluation.state import MetricState
from quality import baselines
from quality.baselines import Frame, Method
from quality.networks import CLASSES, THIN, Network, cached, camvid_files, load_image, thinned
from quality.scoring import milliseconds, predicted_by

LEFT_OUT = CLASSES[-2:]
FITS: dict[str, dict[str, Any]] = {
    "vbll": dict(variant="vbll"),
    "t-vbll": dict(variant="t-vbll"),
    "het-vbll": {},
    "marginal": dict(marginal=True),
}
_KNOWN, _UNKNOWN_IDS, _VOID = len(CLASSES) - 2, (9, 10), 11
# Each row's method, and its maps for errors and for unseen classes. Of several, the best counts.
_ROWS = {
    "Softmax": ("softmax", ["total"], ["total", "confidence"]),
    "Temperature scaling": ("temperature", ["total"], ["total", "confidence"]),
    "Max logit": ("softmax", ["max_logit"], ["max_logit"]),
    "Mahalanobis distance": ("mahalanobis", ["novelty"], ["novelty"]),
    "MC dropout, 20 passes": ("dropout", ["total"], ["total", "epistemic", "confidence"]),
    "Ensemble of 3": ("ensemble", ["total"], ["total", "epistemic", "confidence"]),
    "VBLL": ("vbll", ["total"], ["epistemic"]),
    "t-VBLL": ("t-vbll", ["total"], ["epistemic"]),
    "Het-VBLL": ("het-vbll", ["total"], ["epistemic"]),
    "Het-VBLL, marginal bound": ("marginal", ["total"], ["epistemic"]),
    "Het-VBLL's total entropy": ("het-vbll", [], ["total"]),
    "Het-VBLL's `novelty`": ("het-vbll", ["novelty"], ["novelty"]),
}


class _MetricWithCurves(UncertaintyMetric):
    def compute_metrics(self, results: list[MetricState]) -> dict[str, Any]:
        (tally,) = results
        curves = {"reliability": tally["", "calibration"].sum(1).tolist()}
        for (name, kind), values in tally.items():
            if kind == "unknown":
                false, true = values[:, values.any(0)][:, ::-1].cumsum(1)
                at = np.searchsorted(true, np.linspace(0.01, 1, 100) * true[-1]).clip(max=len(true) - 1)
                curves[f"{name}.precision"] = (true / (true + false))[at].tolist()
        return {name: float(value) for name, value in super().compute_metrics(results).items()} | curves


class StreetScenes:
    """Each of the `networks` is a seed, and together they are the ensemble."""

    def __init__(self, data: Path, networks: Sequence[Network]) -> None:
        self._data, self._networks = data, networks
        self._models = [network.load() for network in networks]
        self.frames = functools.cache(self._frames)
        self.method = functools.cache(self._method)

    def _frames(self, split: str) -> list[Frame]:
        cfg = Config.fromfile(self._networks[0].config)
        return [
            (thinned(load_image(self._models[0], cfg, frame)), torch.tensor(np.array(Image.open(mask))[THIN]))
            for frame, mask in camvid_files(self._data, split)
        ]

    def _method(self, name: str, seed: int) -> Method:
        model = self._models[seed]
        if name in FITS:
            with torch.enable_grad():
                return predicted_by(self._networks[seed].fitted(name, **FITS[name]).load())
        if name == "ensemble":
            return baselines.ensemble(self._models)
        if name == "softmax":
            return baselines.softmax(model)
        if name == "temperature":
            logits = [(baselines.softmax(model)(batch)["seg_logits"], mask) for batch, mask in self.frames("val")]
            return baselines.softmax(model, baselines.temperature_for(logits))
        val = baselines.feature_grid(model, self.frames("val")[::3])
        if name == "dropout":
            return baselines.mc_dropout(model, baselines.best_dropout_rate(model, val))
        train = baselines.feature_grid(model, self.frames("train")[::3])
        return baselines.mahalanobis(model, baselines.best_mahalanobis(train, val, _KNOWN, _UNKNOWN_IDS))

    @torch.no_grad()
    def scores(self, name: str, seed: int) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            torch.manual_seed(seed)
            method, metric = self.method(name, seed), _MetricWithCurves(_UNKNOWN_IDS, ignore_index=_VOID)
            metric.dataset_meta = dict(classes=CLASSES[:_KNOWN])
            for batch, mask in self.frames("test"):
                fields = method(batch) | dict(gt_sem_seg=mask[None])
                metric.process({}, [{field: dict(data=values) for field, values in fields.items()}])
            return metric.evaluate(len(self.frames("test")))

        return cached(self._networks[seed].config.parent / f"{name}.json", compute)

    def table(self) -> list[list[Any]]:
        names = list(dict.fromkeys(name for name, _, _ in _ROWS.values()))
        seeds = {name: range(1 if name == "ensemble" else len(self._models)) for name in names}
        runs = {name: [self.scores(name, seed) for seed in seeds[name]] for name in names}
        cfg, timed = Config.fromfile(self._networks[0].config), camvid_files(self._data, "test")[::20]
        batches = [load_image(self._models[0], cfg, frame) for frame, _ in timed]
        costs = milliseconds({name: self.method(name, 0) for name in names}, batches)
        table: list[list[Any]] = [
            ["Method", "mIoU", "NLL", "ECE", "Error AUROC", "Unseen AUROC", "Unseen AP", "ms"]
        ]
        for title, (name, for_errors, for_unseen) in _ROWS.items():

            def best(score: str, maps: Sequence[str] = ("",), name: str = name) -> float:
                return max(
                    float(np.mean([run[f"{key}.{score}".lstrip(".")] for run in runs[name]])) for key in maps
                )

            own = for_errors == ["total"]
            row = [f"{best('mIoU'):.2f}", f"{best('NLL'):.4f}", f"{best('ECE'):.4f}"] if own else [""] * 3
            row += [f"{best('error_AUROC', for_errors):.4f}" if for_errors else ""]
            row += [f"{best(score, for_unseen):.3f}" for score in ("unknown_AUROC", "unknown_AP")]
            table.append([title, *row, f"{costs[name]:.0f}"])
        return table
