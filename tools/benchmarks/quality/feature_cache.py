"""Keep DINOv2's tokens on disk, so that an image goes through it once for all fits and scores."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.models.backbones.dinov2 import Dinov2

_FORWARD = Dinov2.forward


@contextmanager
def cached_tokens(folder: Path, read: bool = True) -> Iterator[None]:
    """Without `read`, tokens are computed afresh, as a timed run needs, and still stored."""

    def forward(network: Dinov2, images: Tensor) -> Tensor:
        key = hashlib.sha256(images.contiguous().numpy().tobytes() + network.norm.weight.numpy().tobytes())
        path = folder / f"{key.hexdigest()[:32]}.pt"
        if read and path.exists():
            stored: Tensor = torch.load(path, weights_only=True)
            return stored
        tokens = _FORWARD(network, images)
        with atomic_write(path) as file:
            torch.save(tokens, file)
        return tokens

    with mock.patch.object(Dinov2, "forward", forward):
        yield
