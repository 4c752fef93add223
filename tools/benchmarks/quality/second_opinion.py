"""One table for each data set: `fit --second-opinion` beside what a user can do without it."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.fitting.feature_cache import cached_features
from quality import baselines
from quality.baselines import Frame, Method
from quality.data_sets import DataSet
from quality.networks import CLASSES, Network, cached, camvid_config, camvid_files, folder_config, train
from quality.scoring import Files, Table, folder_files, load_frames, milliseconds, predicted_by, score
from quality.street_scenes import LEFT_OUT

_BASELINE_MAPS = ["total", "epistemic", "confidence"]
# Each row's method, its map for errors, and its maps for unknown objects, of which the best counts.
_ROWS = {
    "Softmax": ("softmax", "total", _BASELINE_MAPS),
    "Temperature scaling": ("temperature", "total", _BASELINE_MAPS),
    "Max logit": ("softmax", "max_logit", ["max_logit"]),
    "Ensemble of 3": ("ensemble", "total", _BASELINE_MAPS),
    "`fit`": ("fit", "total", ["unknown"]),
    "The frozen network alone": ("frozen", "total", ["unknown"]),
    "`fit --second-opinion`": ("pooled", "total", ["unknown"]),
}
_METHODS = list(dict.fromkeys(method for method, _, _ in _ROWS.values()))
# The road scenes are resized to 1.5 times the height that the network learned on, for their small obstacles.
_ROAD_SIZE = (480, 270)


class Comparison:
    """Three networks trained with `cfg`. The first is fitted, and together they are the ensemble."""

    def __init__(self, cfg: Config, work: Path, classes: Sequence[str], val: Files, thin: bool = False) -> None:
        self._cfg, self._work, self._classes, self._val, self._thin = cfg, work, classes, val, thin
        self.tokens = work.parent / "tokens"
        self.method = functools.cache(self._method)
        self._plain = functools.cache(lambda seed: self._network(seed).load())

    def _network(self, seed: int) -> Network:
        return train(self._cfg, self._work / f"seed{seed}", seed)

    def pooled(self) -> Network:
        first = self._network(0).fitted()
        with cached_features(self.tokens):
            return first.fitted("second-opinion", second_opinion=True)

    def frames(self, files: Files, size: tuple[int, int] | None = None) -> list[Frame]:
        cfg = Config(self._cfg.to_dict())
        if size:
            cfg.test_dataloader.dataset.pipeline[1].update(scale=size, interpolation="area")
        return load_frames(self._plain(0), cfg, files, self._thin)

    def _method(self, name: str) -> Method:
        if name == "softmax":
            return baselines.softmax(self._plain(0))
        if name == "temperature":
            with torch.no_grad():
                logits = [
                    (self.method("softmax")(batch)["seg_logits"], mask) for batch, mask in self.frames(self._val)
                ]
            return baselines.softmax(self._plain(0), baselines.temperature_for(logits))
        if name == "ensemble":
            return baselines.ensemble([self._plain(seed) for seed in range(3)])
        model = (self._network(0).fitted() if name == "fit" else self.pooled()).load()
        if name == "frozen":
            # The pooled model's `unknown` comes from this network alone.
            model.second_opinion.unknown_scorer.load_state_dict(model.unknown_scorer.state_dict())
            model = model.second_opinion
        return predicted_by(model)

    def scores(
        self, split: str, method: str, frames: Callable[[], list[Frame]], **settings: Any
    ) -> dict[str, float]:
        def compute() -> dict[str, float]:
            predict = self.method(method)
            with cached_features(self.tokens):
                return score(predict, frames(), self._classes, **settings)

        result: dict[str, float] = cached(self._work / "scores" / f"{split}_{method}.json", compute)
        return result

    def times(self, name: str, files: Files, size: tuple[int, int] | None = None) -> dict[str, float]:
        def compute() -> dict[str, float]:
            batches = [batch for batch, _ in self.frames(files[:5], size)]
            for sample in (batch["data_samples"][0] for batch in batches if self._thin and not size):
                sample.set_metainfo(dict(ori_shape=tuple(3 * side for side in sample.ori_shape)))
            return milliseconds({method: self.method(method) for method in _METHODS}, batches)

        result: dict[str, float] = cached(self._work / "times" / f"{name}.json", compute)
        return result

    def table(
        self, title: str, split: str, files: Files, size: tuple[int, int] | None = None, **settings: Any
    ) -> Table:
        """`settings` are the metric's."""
        frames = functools.cache(lambda: self.frames(files, size))
        runs = {method: self.scores(split, method, frames, **settings) for method in _METHODS}
        times = self.times("road", files, size) if size else self.times("val", self._val)
        labelled, unknowns = "NLL" in runs["softmax"], "total.unknown_AP" in runs["softmax"]
        header = ["mIoU", "NLL", "ECE", "Error AUROC"] * labelled + ["Unknown AUROC", "AP", "FPR95"] * unknowns
        table = [[title, *header, "ms"]]
        for row, (method, for_errors, for_unknowns) in _ROWS.items():
            run, cells = runs[method], []
            if labelled:
                own = [f"{run['mIoU']:.1f}", f"{run['NLL']:.3f}", f"{run['ECE']:.3f}"]
                cells += [*(own if for_errors == "total" else [""] * 3), f"{run[f'{for_errors}.error_AUROC']:.3f}"]
            if unknowns:
                maps = [name for name in for_unknowns if f"{name}.unknown_AP" in run]
                for kind, best in (("AUROC", max), ("AP", max), ("FPR95", min)):
                    cells.append(f"{best(run[f'{name}.unknown_{kind}'] for name in maps):.3f}")
            table.append([row, *cells, f"{times[method]:.0f}"])
        return table


def camvid(data: Path, work: Path, steps: int) -> Comparison:
    cfg, val = camvid_config(data / "camvid", LEFT_OUT, steps), camvid_files(data / "camvid", "val")
    return Comparison(cfg, work / "camvid", CLASSES[: -len(LEFT_OUT)], val, thin=True)


def prepared(data_set: DataSet, data: Path, work: Path) -> tuple[Comparison, Path]:
    root = data_set.prepared(data, work)
    cfg = folder_config(root, data_set.classes, data_set.steps)
    return Comparison(cfg, work / data_set.name, data_set.classes, folder_files(root / "val")), root


def camvid_table(comparison: Comparison, data: Path) -> Table:
    files = camvid_files(data / "camvid", "test")
    return comparison.table("CamVid `test`", "test", files, unknown_ids=(9, 10), ignore_index=11)


def road_tables(comparison: Comparison, data: Path) -> list[Table]:
    files = {track: folder_files(data / "road_unknowns" / track) for track in ("anomaly", "obstacle")}
    return [
        comparison.table(f"`{track}`", track, own, _ROAD_SIZE, anomaly_masks=True) for track, own in files.items()
    ]


def observer_table(comparison: Comparison, root: Path) -> Table:
    """How well each map finds the pixels that the retina's two observers drew differently."""

    @functools.cache
    def frames() -> list[Frame]:
        first, second = (comparison.frames(folder_files(root / split)) for split in ("test", "second_observer"))
        return [(batch, (mask != other).byte()) for (batch, mask), (_, other) in zip(first, second, strict=True)]

    maps = ("total", "aleatoric", "epistemic")
    table = [["Where the observers differ: AUROC, AP", *(name.capitalize() for name in maps)]]
    for row, (method, for_errors, _) in _ROWS.items():
        run = comparison.scores("observers", method, frames, anomaly_masks=True)
        keys = [f"{name}.unknown" for name in (maps if for_errors == "total" else (for_errors, "", ""))]
        cells = [
            f"{run[f'{key}_AUROC']:.3f}, {run[f'{key}_AP']:.3f}" if f"{key}_AP" in run else "" for key in keys
        ]
        table.append([row, *cells])
    return table
