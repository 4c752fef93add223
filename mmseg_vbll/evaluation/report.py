"""Compute the named metrics from a tally."""

import numpy as np
import torch

from mmseg_vbll.evaluation.histograms import bin_of
from mmseg_vbll.evaluation.scores import (
    calibration_error,
    detection_scores,
    equal_count_calibration_error,
    patch_agreement,
    risk_curve,
)
from mmseg_vbll.evaluation.tally import CALIBRATION_BINS, MetricState


def class_areas(tally: MetricState) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's correct, predicted and labelled pixels."""
    predicted, correct, _ = tally["", "calibration"].sum(2)
    return correct, predicted, tally["", "class areas"]


def calibration_scores(tally: MetricState) -> dict[str, float]:
    by_class = tally["", "calibration"]
    pixels = by_class[0].sum()
    right, wrong = tally["confidence", "wrong"]
    return dict(
        NLL=float(-tally["", "log likelihood"] / pixels),
        Brier=float(tally["", "brier"][1].sum() / pixels),
        ECE=float(calibration_error(*by_class.sum(1))),
        ECE_equal_count=equal_count_calibration_error(
            right + wrong, right, tally["", "confidence"], CALIBRATION_BINS
        ),
        ECE_per_class=float(calibration_error(*by_class[:, by_class[0].any(1)]).mean()),
    )


def _error_scores(tally: MetricState, name: str) -> dict[str, float]:
    right, wrong = tally[name, "wrong"]
    detection = detection_scores(right, wrong)
    sparsified, oracle = risk_curve(right + wrong, tally[name, "brier"])[1], risk_curve(*tally["", "brier"])[1]
    accurate, inaccurate = tally[name, "patches"]
    patch_mean = torch.tensor(tally[name, "patch sum"] / (accurate + inaccurate).sum())
    return dict(
        error_AUROC=detection["AUROC"],
        error_AP=detection["AP"],
        AURC=float(risk_curve(right + wrong, wrong)[1].mean()),
        AUSE=float((sparsified - oracle).mean() / max(oracle[-1], 1e-30)),
        PAvPU=patch_agreement(accurate, inaccurate, int(bin_of(patch_mean)) + 1),
    )


def map_scores(tally: MetricState) -> dict[str, dict[str, float]]:
    """Each map's scores for detecting errors and unknown objects, where the tally has them."""
    scores: dict[str, dict[str, float]] = {}
    for (name, kind), values in tally.items():
        if kind == "wrong":
            scores.setdefault(name, {}).update(_error_scores(tally, name))
        elif kind == "unknown":
            found = {f"unknown_{score}": value for score, value in detection_scores(*values).items()}
            scores.setdefault(name, {}).update(found)
    return scores
