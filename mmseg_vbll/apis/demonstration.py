"""Train and run Het-VBLL SegFormer-B0 on generated scenes, with no download."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll.apis.prediction.command import predict
from mmseg_vbll.compat.runner import restore_process_state
from mmseg_vbll.datasets.demo_scenes import PALETTE, Scene, write_scenes
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.fitting.held_out import sample_outputs
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.width import set_width_by_gap
from mmseg_vbll.inference.loading import packaged_config
from mmseg_vbll.inference.model_folder import ModelFolder
from mmseg_vbll.log import progress_bar

_SCENES = dict(val=24, train=200, test=12)


@dataclass(frozen=True)
class DemoResult:
    """`means[region][map]` is a map's mean over that region of the test scenes."""

    out_dir: Path
    miou: float
    means: dict[str, dict[str, float]]


class _ProgressHook(Hook):
    def before_train(self, runner: Runner) -> None:
        self._bar = progress_bar(desc="Training", total=runner.max_iters, unit="step", mininterval=1)

    def after_train_iter(self, runner: Runner, **kwargs: Any) -> None:
        self._bar.update()

    def after_train(self, runner: Runner) -> None:
        self._bar.close()


def demo_config(data_root: Path, steps: int) -> Config:
    cfg = Config.fromfile(packaged_config("demo/segformer_mit-b0-het-vbll_demo-96x160.py"))
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset.data_root = str(data_root.resolve())
        loader.dataset.metainfo = dict(classes=list(PALETTE), palette=list(PALETTE.values()))
    cfg.train_cfg.max_iters = cfg.param_scheduler[-1].end = steps
    return cfg


def _set_width(model: Any, cfg: Config) -> None:
    cfg = copy.deepcopy(cfg)
    cfg.val_dataloader = copy.deepcopy(cfg.test_dataloader)
    cfg.val_dataloader.dataset.data_prefix = dict(img_path="images/val", seg_map_path="masks/val")
    held_out = sample_outputs(model.eval(), LabelledImages(cfg, "val"))
    set_width_by_gap(model, LabelledImages(cfg, "train").subset(_SCENES["val"]), held_out)


def _train(cfg: Config) -> tuple[dict[str, Any], float]:
    """Train, and return the checkpoint and the test mIoU."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work_dir, restore_process_state():
        cfg.merge_from_dict({"work_dir": work_dir, "log_level": "ERROR", "default_hooks.checkpoint": None})
        # mmengine reuses a visualiser by name, and a later run would write into this folder once it is gone.
        cfg.visualizer.name = work_dir
        del cfg.default_hooks["uncertainty"], cfg.default_hooks["visualization"]
        runner = Runner.from_cfg(cfg)
        runner.register_hook(_ProgressHook())
        model = runner.train()
        _set_width(model, cfg)
        meta = dict(dataset_meta=runner.train_dataloader.dataset.metainfo)
        return dict(meta=meta, state_dict=model.state_dict()), float(runner.test()["mIoU"])


def _region_means(scenes: dict[str, Scene], maps_dir: Path) -> dict[str, dict[str, float]]:
    ambiguous = np.stack([scene.ambiguous for scene in scenes.values()])
    unseen = np.stack([scene.unseen for scene in scenes.values()])
    maps = [dict(np.load(maps_dir / f"{name}.npz")) for name in scenes]
    stacked = {key: np.stack([image_maps[key] for image_maps in maps]) for key in maps[0]}
    regions = dict(ambiguous=ambiguous, unseen=unseen, ordinary=~ambiguous & ~unseen)
    return {
        region: {key: float(values[mask].mean()) for key, values in stacked.items()}
        for region, mask in regions.items()
    }


def demo(out_dir: str | Path = "demo", *, steps: int = 400) -> DemoResult:
    """Write the scenes, `config.py`, `model.pth` and the predictions to a new folder, or an earlier demo's."""
    if steps < 1:
        raise ConfigError(f"{steps} steps are too few. Choose 1 or more.")
    out_dir = Path(out_dir)
    folder, data_root = ModelFolder(out_dir, "demo"), out_dir / "data"
    cfg, rng = demo_config(data_root, steps), np.random.default_rng(0)
    with folder.claim(overwrite=True):
        if not folder.config.exists():
            if any(not path.name.startswith(".") for path in out_dir.iterdir()):
                raise DataError(
                    f"{out_dir} holds other files, which the demo might replace. Choose another folder."
                )
            # Written first, so that an interrupted demo's folder is recognised.
            folder.save(cfg, load_from=False)
        write_scenes(data_root, "train", rng, _SCENES["train"])
        scenes = write_scenes(data_root, "test", rng, _SCENES["test"])
        write_scenes(data_root, "val", rng, _SCENES["val"])
        saved, miou = _train(demo_config(data_root, steps))
        folder.save(cfg, saved, load_from=False)
    images = [data_root / "images/test" / f"{name}.png" for name in scenes]
    predict(folder.config, folder.checkpoint, images, out_dir, overwrite=True)
    return DemoResult(out_dir, miou, _region_means(scenes, out_dir / "maps"))
