"""mIoU, calibration and the quality of each uncertainty map, in one evaluator."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import broadcast_object_list, gather_object, get_dist_info
from mmengine.logging import print_log
from mmseg.evaluation import IoUMetric
from mmseg.registry import METRICS
from prettytable import PrettyTable

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation.blocks import probability_blocks
from mmseg_vbll.evaluation.plots import save_plots
from mmseg_vbll.evaluation.scores import calibration_scores, class_areas, map_scores
from mmseg_vbll.evaluation.state import MetricAccumulator, MetricState, sum_states
from mmseg_vbll.labels.checks import is_sparse
from mmseg_vbll.models.geometry import check_not_padded


@METRICS.register_module()
class UncertaintyMetric(IoUMetric):
    """Scores a Bayesian or a plain model over every pixel, in constant memory.

    Args:
        unknown_ids: labels of objects that the model has no class for.
        anomaly_masks: the masks hold 0 for known, 1 for unknown and `ignore_index`, and no classes.
        plot_dir: where to draw the reliability and risk–coverage plots.
        **kwargs: IoUMetric's arguments.
    """

    # None, as in IoUMetric, gives the same names with a warning.
    default_prefix = ""

    def __init__(
        self,
        unknown_ids: Sequence[int] = (),
        anomaly_masks: bool = False,
        plot_dir: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if anomaly_masks and unknown_ids:
            raise ConfigError("Anomaly masks mark unknown objects with 1. Remove unknown_ids, or anomaly_masks.")
        if self.ignore_index in unknown_ids:
            raise ConfigError(f"{self.ignore_index} is both ignore_index and in unknown_ids. Change one of them.")
        self.unknown_ids = [1] if anomaly_masks else list(unknown_ids)
        self.anomaly_masks, self.plot_dir = anomaly_masks, plot_dir
        self._reset()

    def _reset(self) -> None:
        self._accumulator = MetricAccumulator()
        self._last: Mapping[str, Any] | None = None
        self._seen = 0

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if self.output_dir is not None:
            # IoUMetric writes the label files. Its per-image results are not needed.
            super().process(data_batch, data_samples)
            self.results.clear()
        if self.format_only:
            return
        for sample in data_samples:
            self._seen += 1
            if get_dist_info()[1] == 1:
                self._add(sample, self._accumulator)
                continue
            # The last image waits until `evaluate` knows whether the sampler repeated it.
            if self._last is not None:
                self._add(self._last, self._accumulator)
            self._last = sample

    def state_of(self, sample: Mapping[str, Any]) -> MetricState:
        """Return one image's state, for `compute_metrics`, without adding it to the metric's."""
        accumulator = MetricAccumulator()
        self._add(sample, accumulator)
        return accumulator.state()

    def _add(self, sample: Mapping[str, Any], accumulator: MetricAccumulator) -> None:
        logits = sample["seg_logits"]["data"]
        labels = sample["gt_sem_seg"]["data"][0].to(logits.device, torch.long)
        mask = sample.get("seg_map_path", "A mask")
        if labels.shape != logits.shape[1:]:
            raise DataError(
                f"{mask} is {tuple(labels.shape)}, but its image is {tuple(logits.shape[1:])}. "
                "Give them one size, and load the masks after any resizing in the test pipeline."
            )
        classes = len(self.dataset_meta["classes"])
        if not self.anomaly_masks and classes != max(len(logits), 2):
            raise ConfigError(
                f"The dataset has {classes} classes and the model {max(len(logits), 2)}. "
                "Set the dataset's metainfo to the model's classes."
            )
        if "total_entropy" not in sample:
            check_not_padded(sample)
        unknown = torch.isin(labels, labels.new_tensor(self.unknown_ids))
        known = (labels != self.ignore_index) & ~unknown
        stray = labels[known & (labels >= (1 if self.anomaly_masks else classes))]
        if len(stray):
            allowed = "0, 1" if self.anomaly_masks else f"0–{classes - 1}, unknown_ids"
            raise DataError(
                f"{mask} holds label {int(stray[0])}, but only {allowed} and ignore_index={self.ignore_index} "
                "are valid. Correct the mask or those settings."
            )
        if not self.anomaly_masks and known.any():
            accumulator.add_mask(is_sparse(labels.cpu().numpy(), self.ignore_index))
        for block in probability_blocks(sample):
            if not self.anomaly_masks and known[block.rows].any():
                accumulator.add_labelled(block, labels[block.rows], known[block.rows])
            if self.unknown_ids:
                accumulator.add_unknowns(block, known[block.rows], unknown[block.rows])

    def evaluate(self, size: int) -> dict[str, float]:
        """Merge the processes' states. `size` is the length of the dataset."""
        rank, world_size = get_dist_info()
        # The sampler deals images to the ranks in turn, and evens them out with at most one repeat each.
        if self._last is not None and (self._seen - 1) * world_size + rank < size:
            self._add(self._last, self._accumulator)
        states = gather_object(self._accumulator.state())
        self._reset()
        shared = [self.compute_metrics(states) if rank == 0 else {}]
        broadcast_object_list(shared)
        return {f"{self.prefix}/{name}" if self.prefix else name: value for name, value in shared[0].items()}

    def compute_metrics(self, results: list[MetricState]) -> dict[str, float]:
        if self.format_only:
            return super().compute_metrics([])
        state = sum_states(results)
        if not state:
            raise DataError(f"No mask has a pixel other than ignore_index={self.ignore_index}. Check the masks.")

        metrics: dict[str, float] = {}
        whole, sparse = state.get(("", "masks"), (0, 0))
        if prefix := "strokes_only." if sparse > whole else "":
            print_log(
                "Most masks hold only strokes, so these scores are of the labelled pixels, and far better than "
                "the model's. To score the model, label some images whole.",
                "current",
            )
        if ("", "calibration") in state:
            correct, predicted, labelled = map(torch.from_numpy, class_areas(state))
            metrics |= super().compute_metrics([(correct, predicted + labelled - correct, predicted, labelled)])
            metrics |= calibration_scores(state)
            if self.plot_dir is not None:
                save_plots(state, Path(self.plot_dir))

        by_map = map_scores(state)
        table = PrettyTable(["Map", *by_map["total"]])
        for name, scores in by_map.items():
            table.add_row([name, *(f"{value:.4f}" for value in scores.values())])
            metrics |= {f"{name}.{score}": value for score, value in scores.items()}
        print_log(f"per map results:\n{table}", "current")
        return {prefix + name: value for name, value in metrics.items()}
