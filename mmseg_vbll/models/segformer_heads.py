"""SegFormer's decoder with each of the three last layers. The stock parameters keep their names."""

from collections.abc import Sequence

from mmseg.models.decode_heads import SegformerHead
from mmseg.models.utils import resize
from mmseg.registry import MODELS
from torch import Tensor
from torch.nn.functional import conv2d

from mmseg_vbll.models.bayesian_head import BayesianHead


class _BayesianSegformerHead(BayesianHead, SegformerHead):
    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        # A 1×1 convolution commutes with resizing, so each level's slice of the fusion runs while it is small.
        levels = self._transform_inputs(inputs)
        fusion = self.fusion_conv
        slices = fusion.conv.weight.split(self.channels, dim=1)
        fused = conv2d(self.convs[0](levels[0]), slices[0], fusion.conv.bias)
        for level, conv, weight in zip(levels[1:], self.convs[1:], slices[1:], strict=True):
            fused = fused + resize(
                conv2d(conv(level), weight),
                size=fused.shape[2:],
                mode=self.interpolate_mode,
                align_corners=self.align_corners,
            )
        return fusion.activate(fusion.norm(fused) if fusion.with_norm else fused)


@MODELS.register_module()
class VBLLSegformerHead(_BayesianSegformerHead):
    """A point estimate of the noise. Priors: `prior_scale`, `wishart_scale`, `dof`."""

    variant = "vbll"


@MODELS.register_module()
class TVBLLSegformerHead(_BayesianSegformerHead):
    """An inverse Gamma posterior on the noise. Priors: `prior_scale`, `wishart_scale`, `dof`."""

    variant = "t-vbll"


@MODELS.register_module()
class HetVBLLSegformerHead(_BayesianSegformerHead):
    """Noise that depends on the pixel. Priors: `prior_scale`, `noise_prior_scale`."""

    variant = "het-vbll"
