"""Small sources of labels of several kinds, and what a config's datasets make of them."""

import json
import zlib

import numpy as np
from helpers import blocky_pair, save_image
from mmengine import Config
from mmseg.registry import DATASETS

SIZE = (32, 48)


def scene(name, classes=3):
    """An image, and the labels that its colours give away."""
    return blocky_pair(np.random.default_rng(zlib.crc32(name.encode())), range(classes), SIZE)


def write_masks(root, names, values=(0, 1, 2)):
    for name in names:
        image, labels = scene(name, len(values))
        save_image(image, root / f"images/{name}.png")
        save_image(np.array(values, np.uint8)[labels], root / f"masks/{name}.png")
    return root


def blocks(name, labels, kind="rectangle"):
    """labelme's shapes for the scene's blocks that have a class in `labels`: each whole, or a point in it."""
    corners = [(x, y) for x in range(0, SIZE[1], 8) for y in range(0, SIZE[0], 8)]
    points = dict(rectangle=[(0, 0), (7, 7)], point=[(4, 4)], line=[(2, 4), (5, 4)])[kind]
    truth = scene(name)[1]
    return [
        dict(label=labels[truth[y, x]], shape_type=kind, points=np.add(points, (x, y)).tolist())
        for x, y in corners
        if truth[y, x] in labels
    ]


def write_labelme(root, names, labels, kind="rectangle"):
    for name in names:
        save_image(scene(name)[0], root / f"{name}.png")
        content = dict(shapes=blocks(name, labels, kind), imagePath=f"{name}.png", imageData=None)
        (root / f"{name}.json").write_text(json.dumps(content))
    return root


def masks_in(config, split):
    """Each image's labels, by its stem. No image may come twice."""
    cfg = Config.fromfile(config)
    dataset = DATASETS.build(dict(cfg[f"{split}_dataloader"].dataset, pipeline=cfg.test_pipeline))
    samples = [dataset[index]["data_samples"] for index in range(len(dataset))]
    masks = {sample.img_path.rpartition("/")[2][:-4]: sample.gt_sem_seg.data[0].numpy() for sample in samples}
    assert len(masks) == len(samples)
    return masks


def metainfo_in(config):
    return Config.fromfile(config).train_dataloader.dataset.metainfo
