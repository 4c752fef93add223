"""Fit the Bayesian last layer and the novelty score of a model that was converted from a trained stock one."""

import math

import torch
from torch import Tensor

from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.model_selection import Fold, GridSearch, Selection
from mmseg_vbll.fitting.sampling import (
    NOVELTY_PIXELS,
    PackedImages,
    PixelSample,
    Window,
    nearest_rows,
    sample_pixels,
)
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import UncertaintyEncoderDecoder

# The feature values that are kept of each split: 512 and 256 MiB.
_TRAIN_VALUES, _VAL_VALUES = 2**27, 2**26


def sample_features(
    model: UncertaintyEncoderDecoder, images: PackedImages, size: int, novelty_size: int = 0
) -> tuple[PixelSample, PixelSample]:
    """Return about `size` pixels with φ, and about `novelty_size` of them with φ and the backbone's features."""
    head, novelty_per_image = model.decode_head, math.ceil(novelty_size / len(images))
    novelty_rows = head.conv_seg.weight.new_zeros(len(images), novelty_per_image, sum(head.novelty.widths))

    def read(window: Window) -> Tensor:
        levels = window.run_backbone()
        features, wanted = head.features(levels), window.indices < novelty_per_image
        if wanted.any():
            rows = nearest_rows([features, *head.levels(levels)], window.grid[:, :, wanted], model.align_corners)
            novelty_rows[window.image.index, window.indices[wanted]] = rows
        return window.at_points(features)

    sample = sample_pixels(model, images, max(1, size // len(images)), read)
    # The first few pixels of each image stand for all of its pixels.
    counts = torch.bincount(sample.images)
    ranks = torch.arange(len(sample), device=counts.device) - (counts.cumsum(0) - counts)[sample.images]
    first = ranks < novelty_per_image
    owners = sample.images[first]
    weights = sample.weights[first] * counts[owners] / counts[owners].clamp(max=novelty_per_image)
    novelty = PixelSample(novelty_rows[owners, ranks[first]], sample.labels[first], weights, owners)
    return sample.normalised(), novelty.normalised()


def fit_trained_network(
    model: UncertaintyEncoderDecoder, train: LabelledImages, val: LabelledImages | None, threshold_logit: float
) -> Selection:
    """Fit the model's head in place, with |D| chosen on `val` if that has images.

    `threshold_logit` is what the conversion took off a one-channel head's logit.
    """
    head, val_pixels = model.decode_head, None
    if val:
        with progress_bar(val, "Reading val", unit="image") as images:
            val_pixels, _ = sample_features(model, images, _VAL_VALUES // head.channels)
    with progress_bar(train, "Reading train", unit="image") as images:
        train_pixels, novelty = sample_features(model, images, _TRAIN_VALUES // head.channels, NOVELTY_PIXELS)
    fold = Fold(head, train_pixels, val_pixels or train_pixels, train.total)
    search = GridSearch([fold], model.estimator, model.keep_labels, threshold_logit)
    selection = search.select_best() if val else search.select_default()
    head.fit_novelty(novelty.features, novelty.weights)
    return selection
