"""One small scene, written as each labelling tool exports it."""

import json

import numpy as np
from helpers import save_image
from mmengine import Config
from mmseg.registry import DATASETS

from mmseg_vbll.io.annotations import find_annotations
from mmseg_vbll.labels import ImageInfo, MaskSpec
from mmseg_vbll.labels.by_name import spec_by_name

SIZE = (32, 48)
#: Left, top, right and bottom. The window lies inside the wall, and comes first.
BOXES = dict(window=(8, 8, 16, 16), wall=(4, 4, 40, 28))
CLASSES = ["background", "wall", "window"]
COLOURS = [[0, 0, 0], [250, 50, 83], [61, 245, 61]]
NAMES = ["train/a", "train/b", "valid/c"]
TRUTH = np.zeros(SIZE, np.uint8)
TRUTH[4:28, 4:40], TRUTH[8:16, 8:16] = 1, 2


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def photo(path):
    save_image(np.random.default_rng(list(path.stem.encode())).integers(0, 256, (*SIZE, 3), np.uint8), path)


def corners(name):
    left, top, right, bottom = BOXES[name]
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def coco_content(files, ids=(1, 2)):
    ids = dict(zip(CLASSES[1:], ids, strict=True))
    return dict(
        images=[dict(id=index, file_name=name, height=32, width=48) for index, name in enumerate(files)],
        categories=[dict(id=0, name="wall", supercategory="none")]
        + [dict(id=number, name=name, supercategory="wall") for name, number in ids.items()],
        annotations=[
            dict(image_id=index, category_id=ids[name], segmentation=[corners(name).ravel().tolist()])
            for index in range(len(files))
            for name in BOXES
        ],
    )


def coco(root):
    for name in NAMES:
        photo(root / f"{name}.jpg")
    write(root / "train/_annotations.coco.json", coco_content(["a.jpg", "b.jpg"]))
    write(root / "valid/_annotations.coco.json", coco_content(["c.jpg"], ids=(7, 3)))


def yolo(root):
    write(root / "data.yaml", "train: ../train/images\nval: /content/set/valid/images\nnames: [wall, window]\n")
    # YOLO's points are pixels, so a shape includes its last row and column.
    shares = {name: ((corners(name) - [[0, 0], [1, 0], [1, 1], [0, 1]]) / SIZE[::-1]).round(6) for name in BOXES}
    lines = [f"{CLASSES.index(name) - 1} {' '.join(map(str, own.ravel()))}\n" for name, own in shares.items()]
    for name in NAMES:
        photo(root / f"{name.replace('/', '/images/')}.jpg")
        write(root / f"{name.replace('/', '/labels/')}.txt", "".join(lines))


def labelme_content(image, shapes):
    return dict(version="5.4.1", shapes=shapes, imagePath=image, imageData=None, imageHeight=32, imageWidth=48)


def labelme(root):
    # labelme's shapes include their last row and column.
    shapes = [
        dict(label="window", shape_type="rectangle", points=[[15, 15], [8, 8]]),
        dict(label="wall", shape_type="polygon", points=[[4, 4], [39, 4], [39, 27], [4, 27]]),
    ]
    for name in NAMES:
        photo(root / f"{name}.jpg")
        write(root / f"{name}.json", labelme_content(f"..\\old\\{name[-1]}.jpg", shapes))


def voc(root):
    lines = [f"{name}:{','.join(map(str, colour))}::\n" for name, colour in zip(CLASSES, COLOURS, strict=True)]
    write(root / "labelmap.txt", "".join(["# label:color_rgb:parts:actions\n", *lines]))
    write(root / "ImageSets/Segmentation/Train.txt", "a\nb\n")
    write(root / "ImageSets/Segmentation/Validation.txt", "c\n")
    for name in "abc":
        photo(root / f"JPEGImages/{name}.jpg")
        save_image(np.array(COLOURS, np.uint8)[TRUTH], root / f"SegmentationClass/{name}.png")
        save_image(TRUTH * 9, root / f"SegmentationObject/{name}.png")


def roboflow(root):
    for name in NAMES:
        photo(root / f"{name}.jpg")
        save_image(TRUTH, root / f"{name}_mask.png")
        write((root / name).with_name("_classes.csv"), "Pixel Value, Class\n0, background\n1, wall\n2, window")


WRITERS = dict(coco=coco, yolo=yolo, labelme=labelme, voc=voc, roboflow=roboflow)


def labels_in(path, classes=CLASSES, size=SIZE):
    """The labels of each image, by split and stem."""
    annotations = find_annotations(path)
    spec = spec_by_name(annotations, MaskSpec.of_indices(dict(classes=classes, background=None)), {}, "")
    return {
        f"{split}/{pair.image.stem}": spec.read_labels(ImageInfo(pair.image, size), pair.masks[0])
        for split, pairs in annotations.splits.items()
        for pair in pairs
    }


def labels_by_stem(config, *splits):
    cfg, found = Config.fromfile(config), {}
    for split in splits or ("train", "val"):
        dataset = DATASETS.build(dict(cfg[f"{split}_dataloader"].dataset, pipeline=cfg.test_pipeline))
        for sample in (dataset[index]["data_samples"] for index in range(len(dataset))):
            found[sample.img_path.rpartition("/")[2].partition(".")[0]] = sample.gt_sem_seg.data[0].numpy()
    return found
