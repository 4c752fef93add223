"""What a network gives at its feature map's resolution, stacked into one tensor for resampling."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.models.scorers import Maps, Scorer


@dataclass(frozen=True)
class Channels:
    """The meaning of a stack's channels: the moments of the logits, and then the named maps.

    `logits` has no pixels. It supplies the number of classes, and the noise that all pixels share.
    """

    logits: LogitDistribution
    names: tuple[str, ...]

    def split(self, stack: Tensor) -> tuple[LogitDistribution, Maps]:
        """Takes N×C×… values."""
        first_map = stack.shape[1] - len(self.names)
        moments = stack[:, :first_map].split(self.logits.mean.shape[1], dim=1)
        maps = {name: stack[:, index] for index, name in enumerate(self.names, first_map)}
        return self.logits.with_moments(moments), maps


def coarse_outputs(
    head: BayesianHead, scorers: Sequence[Scorer], levels: Sequence[Tensor]
) -> tuple[Tensor, Channels]:
    """Run the head and the scorers on the backbone's outputs. Returns an N×C×h×w stack and its channels."""
    moments, scores = [], []
    for features in head.feature_bands(levels):
        logits = head.distribution(features)
        moments.append([moment.movedim(1, -1) for moment in logits.moments()])
        scores.append({k: v for s in scorers for k, v in s.score_features(head, features, logits).items()})
    joined = [torch.cat(bands, dim=1) for bands in zip(*moments, strict=True)]
    logits = logits.with_moments([moment.movedim(-1, 1) for moment in joined])
    maps = {name: torch.cat([band[name] for band in scores], dim=1) for name in scores[0]}
    for scorer in scorers:
        maps |= scorer.score_window(head, levels, logits, maps)
    for name, values in maps.items():
        if values.shape != (size := joined[0].shape[:3]):
            raise ConfigError(
                f"A scorer gave `{name}` the shape {tuple(values.shape)}. Return N×h×w: {tuple(size)}."
            )
    stack = torch.cat([*joined, *(values[..., None].to(joined[0].dtype) for values in maps.values())], dim=3)
    no_pixels = logits.map(lambda moment: moment.new_empty(0, head.num_classes))
    return stack.movedim(-1, 1), Channels(no_pixels, tuple(maps))
