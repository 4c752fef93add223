"""Forecast what more labelled images would buy, from the epistemic entropy of held-out pixels."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from mmseg_vbll.fitting.held_out import HeldOutSample
from mmseg_vbll.models import UncertaintyEncoderDecoder

_WEAKEST, _MULTIPLES = 3, (1, 2, 4, 8)


@dataclass(frozen=True)
class LearningCurve:
    """The held-out `nll` today, and the mean `epistemic` entropy, which is the part that labels could remove."""

    nll: float
    epistemic: float

    def nll_with(self, multiple: float) -> float:
        """The NLL to expect with that many times the images, if the removable part falls as 1/n."""
        return self.nll - min(self.epistemic, self.nll) * (1 - 1 / multiple)


@dataclass(frozen=True)
class Forecast:
    """What more labels would buy a model of this many training `images`, overall and for its weakest classes.

    It can learn from `most_images` at most.
    """

    images: int
    overall: LearningCurve
    weakest: dict[str, LearningCurve]
    most_images: float = math.inf

    def __str__(self) -> str:
        def change(curve: LearningCurve) -> str:
            return f"from {curve.nll:.3f} to {curve.nll_with(2):.3f}"

        if 2 * self.images > self.most_images:
            return f"This model learns from at most {self.most_images:,} images. To gain from more, use `train`."
        gain = (self.overall.nll - self.overall.nll_with(2)) / max(self.overall.nll, 1e-12)
        classes = "; ".join(f"{name} {change(curve)}" for name, curve in self.weakest.items())
        return (
            f"Twice the {self.images:,} training images should lower the loss (NLL) by about {gain:.0%}, "
            f"{change(self.overall)}. For the weakest classes: {classes}."
        )

    def plot(self) -> bytes:
        """The forecast as a PNG."""
        figure = Figure(figsize=(5, 3.2), layout="constrained")
        axes, multiples = figure.subplots(), np.geomspace(1, _MULTIPLES[-1])
        usable = multiples.clip(max=max(self.most_images / self.images, 1))
        curves = [("all pixels", self.overall), *self.weakest.items()]
        lines = [
            axes.plot(self.images * multiples, list(map(curve.nll_with, usable)), "o--", markevery=[0])[0]
            for _, curve in curves
        ]
        axes.set(xscale="log", xlabel="Training images", ylabel="Held-out NLL", ylim=0)
        axes.set_title("Measured (dots) and forecast (dashes)")
        counts = [self.images * multiple for multiple in _MULTIPLES]
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.xaxis.set_minor_locator(NullLocator())
        legend = figure.legend(lines, [name for name, _ in curves], loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        figure.savefig(content := io.BytesIO(), format="png", dpi=120)
        return content.getvalue()


def forecast(
    model: UncertaintyEncoderDecoder,
    held_out: HeldOutSample,
    classes: Sequence[str],
    images: int,
    most_images: float,
) -> Forecast:
    """For a model whose width is set."""
    prediction = model.with_width(held_out.predict(model), held_out.maps)
    losses, weights = held_out.losses(prediction.log_probs)

    def curve(label: int | None) -> LearningCurve:
        chosen = weights if label is None else weights * (held_out.labels == label)
        return LearningCurve(*(float(chosen @ values / chosen.sum()) for values in (losses, prediction.epistemic)))

    present = {name: curve(label) for label, name in enumerate(classes) if (held_out.labels == label).any()}
    weakest = sorted(present.items(), key=lambda item: -item[1].nll)[: min(_WEAKEST, max(len(present) - 1, 1))]
    return Forecast(images, curve(None), dict(weakest), most_images)
