"""SegFormer's decoder with a Bayesian regression layer. It models log depth, so depth is always positive."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmseg.models.decode_heads import SegformerHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional import LogitDistribution, expected_log_likelihood
from mmseg_vbll.functional.upsampled_softmax import BilinearResize
from mmseg_vbll.layers.posterior import PRIOR_NAMES, regression_posterior
from mmseg_vbll.models.heads.base import PosteriorHead
from mmseg_vbll.models.heads.segformer import VBLLSegformerHead

#: The stock settings that depth fixes, each with its value and the reason.
_FIXED: dict[str, tuple[Any, str]] = {
    "num_classes": (1, "depth is one output"),
    "dropout_ratio": (0, "the head would learn dropout's scatter as noise in the depth"),
    "loss_decode": ((), "the head has an objective of its own"),
    "sampler": (None, "picking hard pixels would overstate the noise"),
}


@MODELS.register_module()
class VBLLDepthHead(PosteriorHead, SegformerHead):
    """Learns from the pixels whose depth lies strictly between `min_depth` and `max_depth`.

    Args:
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        covariance: 'diagonal', 'lowrank' or 'dense'.
        rank: the rank of 'lowrank'.
        faithful: for Het-VBLL, train the mean and the features as least squares would.
        **kwargs: the variant's priors, and the arguments of PosteriorHead and SegformerHead.
    """

    def __init__(
        self,
        variant: str = "het-vbll",
        min_depth: float = 0.0,
        max_depth: float = math.inf,
        covariance: str = "diagonal",
        rank: int = 4,
        faithful: bool = False,
        **kwargs: Any,
    ) -> None:
        if not 0 <= min_depth < max_depth:
            raise ConfigError(
                f"min_depth={min_depth} and max_depth={max_depth} are no range of depths. "
                "Choose 0 ≤ min_depth < max_depth."
            )
        for name, (value, reason) in _FIXED.items():
            if kwargs.setdefault(name, value) != value:
                raise ConfigError(f"VBLLDepthHead cannot take {name}={kwargs[name]}, since {reason}. Remove it.")
        priors = {name: kwargs.pop(name) for name in PRIOR_NAMES & kwargs.keys()}
        super().__init__(**kwargs)
        self.posterior = regression_posterior(variant, self.channels, 1, covariance, rank, faithful, **priors)
        self.min_depth, self.max_depth = min_depth, max_depth

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        # The same decoder as in segmentation, whose quicker fusion reads only SegformerHead's modules.
        return VBLLSegformerHead.features(self, inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """The depth, as a stock head gives it."""
        return self.distribution(self.features(inputs)).mean.exp()

    def distribution(self, features: Tensor) -> LogitDistribution:
        # bfloat16 would round a depth of 10 to steps of 16 cm.
        with torch.autocast(features.device.type, enabled=False):
            return super().distribution(features.to(self.conv_seg.weight.dtype))

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        """The data term, as a mean over the valid pixels, and each KL term."""
        dataset_size = self._checked_dataset_size()
        if not all("gt_depth_map" in sample for sample in batch_data_samples):
            raise DataError("A training sample has no gt_depth_map. Put LoadDepthAnnotation in the pipeline.")
        depth = torch.stack([sample.gt_depth_map.data for sample in batch_data_samples]).float()
        # NaN fails both comparisons.
        valid = (depth > self.min_depth) & (depth < self.max_depth)
        coarse = self.distribution(self.features(inputs))
        with torch.autocast(depth.device.type, enabled=False):
            outputs = coarse.map(BilinearResize((depth.shape[2], depth.shape[3]), self.align_corners))
            bound = expected_log_likelihood(outputs, depth.where(valid, 1).log()).where(valid[:, 0], 0)
        mask = adaptive_avg_pool2d(valid[:, 0].float(), (coarse.mean.shape[2], coarse.mean.shape[3]))
        kl_terms = self.posterior.kl_terms(self.conv_seg, coarse, mask)
        terms = {f"loss_kl_{name}": kl / dataset_size for name, kl in kl_terms.items()}
        return dict(loss_bound=-bound.sum() / valid.sum().clamp(min=1), **terms)
