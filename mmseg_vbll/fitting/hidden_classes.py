"""Leave out the background that looks like a class which its source did not list, and so could not mark."""

import torch
from torch.nn.functional import normalize

from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.sampling import PixelSample


def without_hidden_classes(sample: PixelSample, images: LabelledImages, token_channels: int) -> PixelSample:
    """`sample` is from `images`, and its features end with a backbone's tokens.

    Along the direction of a class's mean token, such a pixel lies nearer to the class than to typical background.
    """
    tokens, unlisted = sample.features[:, -token_channels:], images.unlisted_classes()
    hidden = torch.zeros_like(sample.labels, dtype=torch.bool)
    for label in {label for own in unlisted for label in own}:
        lacking = sample.images.new_tensor([index for index, own in enumerate(unlisted) if label in own])
        doubtful = (sample.labels == images.background) & torch.isin(sample.images, lacking)
        if doubtful.any() and (shown := sample.labels == label).any():
            centre = tokens.mean(0)
            direction = tokens[shown].mean(0) - centre
            likeness = torch.cat([normalize(chunk - centre) @ direction for chunk in tokens.split(2**13)])
            hidden |= doubtful & (likeness > (likeness[shown].median() + likeness[doubtful].median()) / 2)
    return sample[(~hidden).nonzero()[:, 0]].normalised() if hidden.any() else sample
