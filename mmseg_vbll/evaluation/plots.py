"""The reliability diagram and the risk–coverage curves."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mmseg_vbll.evaluation.scores import risk_curve
from mmseg_vbll.evaluation.state import CALIBRATION_BINS, MetricState
from mmseg_vbll.io.atomic import atomic_write


def _reliability(state: MetricState) -> Figure:
    pixels, correct, confidence = state["", "calibration"].sum(1)
    used = pixels > 0
    figure = Figure(figsize=(4.2, 5), layout="constrained")
    curve, shares = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    curve.plot((0, 1), (0, 1), "--", color="0.6", label="calibrated")
    curve.plot(confidence[used] / pixels[used], correct[used] / pixels[used], "o-", label="model", clip_on=False)
    curve.set(ylabel="Accuracy", xlim=(0, 1), ylim=(0, 1), title="Reliability")
    curve.legend(frameon=False)
    left_edges = np.arange(CALIBRATION_BINS) / CALIBRATION_BINS
    shares.bar(left_edges, pixels / pixels.sum(), 1 / CALIBRATION_BINS, align="edge", log=True, edgecolor="white")
    shares.set(xlabel="Confidence", ylabel="Share of pixels")
    return figure


def _risk_coverage(state: MetricState) -> Figure:
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    for (name, kind), outcomes in state.items():
        if kind == "wrong":
            axes.plot(*risk_curve(outcomes.sum(0), outcomes[1]), label=name)
    right_and_wrong = state["confidence", "wrong"].sum(1)
    axes.plot(*risk_curve(right_and_wrong, right_and_wrong * (0, 1)), "--", color="0.6", label="errors last")
    axes.set(xlabel="Share of pixels kept, most certain first", ylabel="Error rate", title="Risk–coverage")
    axes.legend(frameon=False)
    return figure


def save_plots(state: MetricState, folder: Path) -> None:
    """Write reliability.png and risk_coverage.png."""
    for name, figure in dict(reliability=_reliability(state), risk_coverage=_risk_coverage(state)).items():
        with atomic_write(folder / f"{name}.png") as file:
            figure.savefig(file, format="png", dpi=150)
