"""Generated scenes whose depth noise is known, and a tiny config that trains on them."""

import numpy as np
from helpers import NARROW, REPO, save_image
from mmengine import Config

NYU_CONFIG = REPO / "configs/depth/segformer_mit-b0-het-vbll_8xb2-25k_nyu-480x480.py"
SIZE = (48, 64)
#: The standard deviation of log depth on the two materials.
QUIET, NOISY = 0.04, 0.16


def depth_scene(rng):
    """A slanted wall and a box, darker with distance. The sensor is noisy on a blue patch, and has gaps.

    Returns the image, the measured depth in millimetres (0 in a gap), and the noise's standard deviation.
    """

    def patch(height, width):
        top, left = rng.integers(SIZE[0] - height), rng.integers(SIZE[1] - width)
        return slice(top, top + height), slice(left, left + width)

    down, across = np.meshgrid(*(np.linspace(-1, 1, length) for length in SIZE), indexing="ij")
    log_depth = rng.uniform(0.9, 1.3) + rng.uniform(-0.25, 0.25) * down + rng.uniform(-0.25, 0.25) * across
    log_depth[patch(16, 16)] -= 0.3
    noise = np.full(SIZE, QUIET)
    noise[patch(32, 36)] = NOISY
    shade = 255 - 130 * log_depth
    image = np.stack([shade, shade, np.where(noise == NOISY, 220, 40)], axis=-1)
    measured = 1000 * np.exp(log_depth + noise * rng.standard_normal(SIZE))
    measured[patch(10, 14)] = 0
    return image.round().astype(np.uint8), measured.round().astype(np.uint16), noise


def write_depth_scenes(root, train=4, test=2):
    """Scenes in NYU's layout. Returns the noise of each test scene, in the dataset's order."""
    rng = np.random.default_rng(0)
    scenes = {
        split: [depth_scene(rng) for _ in range(count)] for split, count in [("train", train), ("test", test)]
    }
    for split, members in scenes.items():
        for index, (image, depth, _) in enumerate(members):
            save_image(image, root / "images" / split / f"room_{index:04}.png")
            save_image(depth, root / "annotations" / split / f"room_{index:04}.png")
    return np.stack([noise for *_, noise in scenes["test"]])


def tiny_depth_config(data_root, work_dir, **options):
    """The shipped NYU config, with a narrow network, the scenes above and four steps."""
    cfg = Config.fromfile(NYU_CONFIG)
    cfg.merge_from_dict(NARROW)
    del cfg.default_hooks["uncertainty"]
    for split in ("train", "val", "test"):
        loader = cfg[f"{split}_dataloader"]
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(data_root), img_suffix=".png", pipeline=cfg.test_pipeline)
    cfg.merge_from_dict(
        {
            "work_dir": str(work_dir),
            # mmengine keeps one visualiser for each name, and it would write to the first run's folder.
            "visualizer.name": str(work_dir),
            "model.backbone.init_cfg": None,
            "model.data_preprocessor.size": SIZE,
            "val_evaluator.crop_type": None,
            "test_evaluator.crop_type": None,
            "train_cfg.max_iters": 4,
            "param_scheduler": None,
            "randomness": dict(seed=0),
        }
    )
    cfg.merge_from_dict(options)
    return cfg
