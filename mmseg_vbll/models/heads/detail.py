"""The decode head of FrozenDinov2: a small MLP on each pixel's patch tokens and filter responses."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmseg_vbll.models.heads.bayesian import BayesianHead

# Feature values in one block of rows, which then stays in a CPU's cache.
_BLOCK_FEATURES = 2**19


class PixelDecoder(nn.Module):
    """From …×F filter responses and …×T tokens to …×C features."""

    def __init__(self, filters: int, tokens: int, channels: int) -> None:
        super().__init__()
        self.from_filters, self.from_tokens = nn.Linear(filters, channels), nn.Linear(tokens, channels)
        self.hidden = nn.Linear(channels, channels)

    def forward(self, filters: Tensor, projected_tokens: Tensor) -> Tensor:
        """Takes the tokens after `from_tokens`, which is cheaper to apply before upsampling."""
        return self.hidden((self.from_filters(filters) + projected_tokens).relu()).relu()


@MODELS.register_module()
class VBLLDetailHead(BayesianHead):
    """Predicts at the resolution of the filters, from `in_channels=[filters, tokens]`.

    Args:
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        **kwargs: the arguments of every Bayesian head.
    """

    def __init__(self, variant: str = "het-vbll", **kwargs: Any) -> None:
        self.variant = variant
        defaults: dict[str, Any] = dict(in_index=[0, 1], input_transform="multiple_select", dropout_ratio=0)
        super().__init__(**defaults | kwargs)
        filters, tokens = self.in_channels
        self.decoder = PixelDecoder(filters, tokens, self.channels)

    def _pixel_inputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        filters, tokens = self._transform_inputs(inputs)
        projected = self.decoder.from_tokens(tokens.movedim(1, -1)).movedim(-1, 1)
        upsampled = interpolate(projected, filters.shape[2:], mode="bilinear", align_corners=self.align_corners)
        return filters.movedim(1, -1), upsampled.movedim(1, -1)

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.decoder(*self._pixel_inputs(inputs)).movedim(-1, 1)

    def feature_bands(self, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
        if torch.compiler.is_compiling() or not inputs[0].is_cpu:
            yield self.features(inputs)
            return
        filters, tokens = self._pixel_inputs(inputs)
        rows = max(1, _BLOCK_FEATURES // tokens[:, 0].numel())
        for block in zip(filters.split(rows, dim=1), tokens.split(rows, dim=1), strict=True):
            yield self.decoder(*block).movedim(-1, 1)
