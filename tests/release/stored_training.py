"""A training that a release has saved halfway, and then resumed itself. Both releases' recipes make one."""

import shutil

import numpy as np
import torch
from helpers import blocky_pair, save_image, tiny_config
from mmengine.runner import Runner

from mmseg_vbll import apis

# The cosine reads each group's base rate from its own state. The warm-up ends after the checkpoint.
OPTIONS = {
    "param_scheduler": [
        dict(type="LinearLR", start_factor=0.5, end=3, by_epoch=False),
        dict(type="CosineAnnealingLR", eta_min_ratio=0.3, end=4, by_epoch=False),
    ],
    "optim_wrapper.optimizer.weight_decay": 5.0,
} | dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])


def resume(root, work_dir):
    """Continue from the stored step 2 in a new folder. Returns the last checkpoint."""
    work_dir.mkdir(exist_ok=True)
    (work_dir / "last_checkpoint").write_text(str(shutil.copy(root / "halfway/iter_2.pth", work_dir)))
    arguments = ["--work-dir", str(work_dir), "--resume", "--cfg-options", f"visualizer.name={work_dir}"]
    apis.train([str(root / "halfway.py"), *arguments])
    return work_dir / "iter_4.pth"


def make(root):
    rng = np.random.default_rng(0)
    for index in range(6):
        image, mask = blocky_pair(rng, range(12))
        save_image(image, root / f"blocks/train/{index}.png")
        save_image(mask, root / f"blocks/trainannot/{index}.png")
    cfg = tiny_config(root / "blocks", root / "halfway", **OPTIONS)
    cfg.dump(root / "halfway.py")
    Runner.from_cfg(cfg).train()
    resume(root, root / "resumed")


def assert_same_weights(path, released_path):
    found, released = (torch.load(file, weights_only=True)["state_dict"] for file in (path, released_path))
    for name in released:
        pair = [each[name] for each in (found, released)]
        if name.endswith(".directions"):
            # Directions of equal variance may turn among themselves. The precision matrix stays.
            precisions = released[name.replace("directions", "precisions")]
            pair = [(each * (precisions[1:] / precisions[0] - 1)) @ each.T for each in pair]
        # BatchNorm cancels the last bias, so its gradient is rounding error, which Adam scales up to a whole step.
        tolerance = 1e-3 if ".novelty." in name or name == "backbone.layers.3.2.bias" else 1e-5
        torch.testing.assert_close(*({name: each} for each in pair), atol=tolerance, rtol=tolerance)


def assert_resumes_as_the_release_does(root, work_dir):
    found, released = resume(root, work_dir), root / "resumed/iter_4.pth"
    assert_same_weights(found, released)
    groups = [torch.load(path, weights_only=True)["optimizer"]["param_groups"] for path in (found, released)]
    assert len(groups[0]) <= 5 and len(groups[1]) > 100
    assert {group["lr"] for group in groups[0]} == {group["lr"] for group in groups[1]}
