"""What a network gives at its feature map's resolution, stacked into one tensor for resampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.functional.cell_summary import CellSummary
from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.models.scorers import Maps, Scorer

#: What is resampled. Only scorers that are `mean_only` get a summary.
Logits = LogitDistribution | CellSummary


@dataclass(frozen=True)
class Channels:
    """The meaning of a stack's channels: the moments of the logits, and then the named maps.

    `logits` has no pixels. It supplies the channels of each moment, and the noise that all pixels share.
    """

    logits: Logits
    names: tuple[str, ...]

    def split(self, stack: Tensor) -> tuple[Logits, Maps]:
        """Takes N×C×… values."""
        *moments, maps = stack.split([*(each.shape[1] for each in self.logits.moments()), len(self.names)], dim=1)
        return self.logits.with_moments(moments), {name: maps[:, index] for index, name in enumerate(self.names)}


def coarse_outputs(
    head: BayesianHead,
    scorers: Sequence[Scorer],
    levels: Sequence[Tensor],
    reduce: Callable[[LogitDistribution], Logits] = lambda logits: logits,
    channels_last: bool = False,
) -> tuple[Tensor, Channels]:
    """Run the head and the scorers on the backbone's outputs. Returns an N×C×h×w stack and its channels.

    `reduce` gets the distribution some rows at a time, and may summarise it. `channels_last` is the stack's
    order in memory.
    """
    moments, scores = [], []
    for features in head.feature_bands(levels):
        distribution = head.distribution(features)
        scores.append({k: v for s in scorers for k, v in s.score_features(head, features, distribution).items()})
        logits = reduce(distribution)
        moments.append(logits.moments())
    joined = [torch.cat(bands, dim=2) if len(bands) > 1 else bands[0] for bands in zip(*moments, strict=True)]
    logits = logits.with_moments(joined)
    maps = {name: torch.cat([band[name] for band in scores], dim=1) for name in scores[0]}
    for scorer in scorers:
        maps |= scorer.score_window(head, levels, cast(LogitDistribution, logits), maps)
    for name, values in maps.items():
        if values.shape != (size := logits.mean[:, 0].shape):
            raise ConfigError(
                f"A scorer gave `{name}` the shape {tuple(values.shape)}. Return N×h×w: {tuple(size)}."
            )
    parts = [*joined, *(values[:, None].to(joined[0].dtype) for values in maps.values())]
    if channels_last:
        stack = torch.cat([part.movedim(1, -1) for part in parts], dim=-1).movedim(-1, 1)
    else:
        stack = torch.cat(parts, dim=1)
    no_pixels = logits.with_moments([moment.new_empty(0, moment.shape[1]) for moment in joined])
    return stack, Channels(no_pixels, tuple(maps))
