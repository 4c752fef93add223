"""Teaching sessions on a tiny DINOv2 and a few small images."""

from contextlib import contextmanager

import numpy as np
from folder_helpers import write_pairs

from mmseg_vbll.apis.teaching.command import open_session


@contextmanager
def tiny_session(root, backbone, count=4, **options):
    """A session in `root/taught` on `root/images`, which are written with their `root/masks` if they are missing.

    `backbone` is `tiny_dinov2.folder`. The images are 48×32, and show three classes. None is encoded yet.
    """
    if not (root / "images").exists():
        write_pairs(root, count=count)
    options = dict(backbone=backbone and str(backbone), seed=0) | options
    with open_session(root / "images", sorted((root / "images").iterdir()), root / "taught", **options) as session:
        yield session


def click_classes(session, mask, image=0, labels=(0, 1, 2)):
    """Name classes a, b, c…, and click three pixels of each of `labels` in that image, whose `mask` is given."""
    for name in "abcdef"[: max(labels) + 1]:
        session.add_class(name)
    for label in labels:
        for row, column in np.random.default_rng(label).choice(np.argwhere(mask == label), 3).tolist():
            session.paint(f"{image}-{row}-{column}", image, label, [(column + 0.5, row + 0.5)], 0.5)
