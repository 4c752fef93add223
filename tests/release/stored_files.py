"""The files that a user of the first release has. `make` runs with that release's code and test helpers."""

import numpy as np
import stored_training
import torch
from depth_helpers import tiny_depth_config, write_depth_scenes
from folder_helpers import write_pairs
from helpers import NARROW, STOCK_HEADS, VARIANTS, blocky_pair, save_image, tiny_config
from mmengine import Config
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model

from mmseg_vbll import apis

MODELS = (*VARIANTS, "wrapper", "depth", "fit")
#: A short, repeatable training with the config that `init` wrote. Weight decay is large enough to be seen.
INIT_OPTIONS = NARROW | {"randomness.seed": 0, "optim_wrapper.optimizer.weight_decay": 5.0}


def predictions(root, name):
    """Every map that mmseg's own API gives for a stored model."""
    model = init_model(str(root / name / "config.py"), str(root / name / "model.pth"), device="cpu")
    model.cfg.test_pipeline = [step for step in model.cfg.test_pipeline if "Annotation" not in step.type]
    sample = inference_model(model, str(root / "data/test/0.png"))
    return {field: value.data for field, value in sample.items()}


def init_config(root, work_dir):
    """The config that `init` wrote, with INIT_OPTIONS. It saves iter_2.pth."""
    cfg = Config.fromfile(root / "init.py")
    cfg.merge_from_dict(
        INIT_OPTIONS | dict(work_dir=str(work_dir), visualizer=dict(type="Visualizer", name=str(work_dir)))
    )
    return cfg


def predict(root, out_dir, labelled):
    model, labels = root / "het-vbll", root / "data/testannot" if labelled else None
    return apis.predict(model / "config.py", model / "model.pth", root / "data/test", out_dir, labels=labels)


def _train(cfg, folder):
    # Steps that are large enough for the maps to vary across the image.
    cfg.merge_from_dict(
        {"optim_wrapper.optimizer.lr": 0.01, "randomness.seed": 0, "default_hooks.checkpoint.interval": 2}
    )
    cfg.merge_from_dict(dict(val_cfg=None, val_dataloader=None, val_evaluator=None))
    folder.mkdir()
    cfg.dump(folder / "config.py")
    Runner.from_cfg(cfg).train()
    (folder / "iter_4.pth").rename(folder / "model.pth")


def make(root):
    from mmseg_vbll.engine import last_layer_fit

    data, rng = root / "data", np.random.default_rng(0)
    for split, index in ((split, index) for split in ("train", "val", "test") for index in range(2)):
        image, mask = blocky_pair(rng, range(12))
        save_image(image, data / split / f"{index}.png")
        save_image(mask, data / f"{split}annot/{index}.png")
    write_depth_scenes(root / "scenes")

    for variant in VARIANTS:
        _train(tiny_config(data, root / variant, variant), root / variant)
    head = dict(STOCK_HEADS["FCNHead"], type="VBLLWrapperHead", head_type="FCNHead", _delete_=True)
    # This model is also exported, which takes longer with a transformer.
    backbone = dict(type="ResNet", depth=18, stem_channels=8, base_channels=8, num_stages=1, _delete_=True)
    backbone |= dict(strides=[1], dilations=[1], out_indices=[0])
    _train(
        tiny_config(data, root / "wrapper", **{"model.decode_head": head, "model.backbone": backbone}),
        root / "wrapper",
    )
    _train(tiny_depth_config(root / "scenes", root / "depth"), root / "depth")
    _train(tiny_config(data, root / "stock", None), root / "stock")
    last_layer_fit._STEPS, last_layer_fit._BATCH = 10, 512
    apis.fit(root / "stock/config.py", root / "stock/model.pth", root / "fit")
    torch.save({name: predictions(root, name) for name in MODELS}, root / "predictions.pth")

    stored_training.make(root)
    write_pairs(root / "pairs")
    apis.init(root / "pairs", root / "init.py", backbone="none", steps=2)
    Runner.from_cfg(init_config(root, root / "init")).train()
    predict(root, root / "run", labelled=False)
    predict(root, root / "labelled_run", labelled=True)
