"""Drafts with awkward names and shapes, and what `--labels` reads back from them."""

import functools

import numpy as np
from helpers import save_image, tiny_model
from mmengine import Config

from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io.annotations import Draft
from mmseg_vbll.runs.names import output_names

SIZE = (32, 48)
CLASSES = ["wall, brick", "Background", "fenêtre 2"]
PALETTE = [[250, 50, 83], [31, 119, 180], [61, 245, 61]]
FILES = ["a.jpg", "day1/a.jpg", "test/a.jpg", "b.jpg", "b.png", "路 é/#c.png", "drafts.png", "images/a.jpg"]


def scene(seed):
    """Nested regions, a thin diagonal, noise, and a corner with no data."""
    labels = np.ones(SIZE, np.uint8)
    labels[2:22, 2:30], labels[5:18, 5:20], labels[8:14, 8:14], labels[10, 10] = 0, 1, 2, 0
    labels[range(20), range(25, 45)] = 2
    labels[24:, :20] = np.random.default_rng(seed).integers(0, 3, (8, 20))
    labels[28:, 40:] = 255
    return labels


def never():
    raise AssertionError("The file itself should have been copied.")


def make_drafts(root, files=FILES):
    """The last has an empty prediction."""
    paths = [root / file for file in files]
    for seed, path in enumerate(paths):
        save_image(np.random.default_rng(seed).integers(0, 256, (*SIZE, 3), np.uint8), path)
    labels = [*map(scene, range(len(paths) - 1)), np.ones(SIZE, np.uint8)]
    names = output_names(paths, [root])
    return [Draft(names[path], path, own, never) for path, own in zip(paths, labels, strict=True)]


@functools.cache
def _network():
    return tiny_model(None, dict(num_classes=3))


def read_back(folder, images, classes=CLASSES, palette=PALETTE, dataset=None):
    """The labels of each image that has some, for a model that was trained on `dataset`."""
    cfg = Config(dict(model={}, test_pipeline=[dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]))
    if dataset:
        cfg.test_dataloader = dict(dataset=dict(dataset, metainfo=dict(classes=classes, palette=palette)))
    model = LoadedModel(_network(), cfg, dict(dataset_meta=dict(classes=classes, palette=palette)))
    given = GivenLabels(folder, output_names(images), model)
    return {image: given.read(image)[1] for image in images if given.pairs[image].masks}


def assert_same(found, drafts):
    assert found.keys() == {draft.source for draft in drafts}
    for draft in drafts:
        np.testing.assert_array_equal(found[draft.source], draft.labels, draft.name)
