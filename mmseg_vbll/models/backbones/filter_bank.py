"""Fixed image filters, which supply the detail that patches of 14 pixels lose."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, pad

# Standard deviations of the Gaussians, in pixels.
_SCALES = (1, 2, 4, 8)


def filter_channels(bands: int = 3) -> int:
    """The bands themselves; at each scale, each band's detail and three shapes; and the local contrast."""
    return bands + (bands + 3) * len(_SCALES) + 1


def _blur(maps: Tensor, std: float) -> Tensor:
    radius, channels = math.ceil(2.5 * std), maps.shape[1]
    kernel = (-(torch.arange(-radius, radius + 1, device=maps.device) / std).square() / 2).softmax(0)
    kernel = kernel.expand(channels, 1, 1, -1)
    across = conv2d(pad(maps, (radius,) * 4, mode="replicate"), kernel, groups=channels)
    return conv2d(across, kernel.mT, groups=channels)


def _edges_and_ridges(grey: Tensor, scale: float) -> list[Tensor]:
    """The gradient's length and the Hessian's two eigenvalues. None of them depends on direction."""
    wide = pad(grey, (1, 1, 1, 1), mode="replicate")
    left, right, up, down = wide[..., 1:-1, :-2], wide[..., 1:-1, 2:], wide[..., :-2, 1:-1], wide[..., 2:, 1:-1]
    xx, yy = left + right - 2 * grey, up + down - 2 * grey
    xy = (wide[..., 2:, 2:] + wide[..., :-2, :-2] - wide[..., 2:, :-2] - wide[..., :-2, 2:]) / 4
    mean, spread = (xx + yy) / 2, (((xx - yy) / 2).square() + xy.square()).sqrt()
    gradient = ((right - left).square() + (down - up).square()).sqrt() / 2
    return [scale * gradient, scale**2 * (mean + spread), scale**2 * (mean - spread)]


def filter_bank(images: Tensor) -> Tensor:
    """N×filter_channels(C)×H×W responses to normalised N×C×H×W images."""
    responses, blurred, last = [], images, 0
    for scale in _SCALES:
        sharper, blurred, last = blurred, _blur(blurred, math.sqrt(scale**2 - last**2)), scale
        responses += [sharper - blurred, *_edges_and_ridges(blurred.mean(1, keepdim=True), scale)]
    filters = torch.cat(responses, dim=1)
    # Dividing by the local contrast makes a faint vessel look like a clear one.
    energy = _blur(avg_pool2d(filters.square().mean(1, keepdim=True), 4), 3)
    contrast = interpolate(energy, images.shape[2:], mode="bilinear").sqrt() + 0.01
    return torch.cat([images, filters / contrast, contrast.log()], dim=1)
