"""The networks that the benchmark compares. Each is made once, and found again on later runs."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from mmseg_vbll import apis
from mmseg_vbll.datasets import CamVidDataset
from mmseg_vbll.datasets.settings import is_mask_step, testing_steps
from mmseg_vbll.inference.loading import build_model, packaged_config, read_checkpoint
from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.models import VBLLSegformerHead

from mmseg.models.decode_heads import SegformerHead  # isort: skip (mmseg cannot be imported before the plugin)

CLASSES = CamVidDataset.METAINFO["classes"]
#: The middle of each 3×3 block. Neighbours add little, and the marginal bound's wide Σ is slow to predict with.
THIN = (slice(1, None, 3),) * 2


@dataclass(frozen=True)
class Network:
    config: Path
    checkpoint: Path

    def load(self) -> Any:
        model = build_model(Config.fromfile(self.config))
        model.load_state_dict(read_checkpoint(self.checkpoint)["state_dict"])
        return model

    def fitted(self, name: str = "het-vbll", **options: Any) -> "Network":
        folder = self.config.parent / name
        if not (folder / "model.pth").exists():
            with torch.enable_grad():
                apis.fit(self.config, self.checkpoint, folder, **options)
        return Network(folder / "config.py", folder / "model.pth")


def base_config(steps: int, head: str = "") -> Config:
    cfg = Config.fromfile(packaged_config(f"resnet/segformer_r18{head}_1xb4-3k_camvid-180x240.py"))
    cfg.train_cfg.max_iters = cfg.param_scheduler[-1].end = steps
    cfg.param_scheduler[0].end = cfg.param_scheduler[-1].begin = max(1, steps // 20)
    return cfg


def camvid_config(data: Path, left_out: Sequence[str], steps: int, head: str = "") -> Config:
    """The pixels of the classes that are left out have no label in any split."""
    cfg = base_config(steps, head)
    kept = [name for name in CLASSES if name not in left_out]
    cfg.model.decode_head.num_classes = len(kept)
    for split in ("train", "val", "test"):
        cfg[f"{split}_dataloader"].dataset.update(data_root=str(data.resolve()), metainfo=dict(classes=kept))
    return cfg


def folder_config(root: Path, classes: Sequence[str], steps: int, head: str = "") -> Config:
    """For a prepared data set: crops of 192 pixels, and a decoder half as wide."""
    cfg = base_config(steps, head)
    cfg.model.decode_head.update(num_classes=len(classes), channels=128)
    cfg.model.data_preprocessor.size = (192, 192)
    load, masks, pack = (dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs"))
    augment = [
        dict(type="RandomCrop", crop_size=(192, 192), cat_max_ratio=0.95),
        dict(type="RandomFlip", prob=0.5),
        dict(type="PhotoMetricDistortion", brightness_delta=16),
    ]
    cfg.test_pipeline = [load, masks, pack]
    cfg.tta_pipeline = cfg.train_pipeline = None
    for split in ("train", "val", "test"):
        cfg[f"{split}_dataloader"].dataset = dict(
            type="FolderSegDataset",
            data_root=str((root / split).resolve()),
            data_prefix=dict(img_path="images", seg_map_path="masks"),
            metainfo=dict(classes=list(classes)),
            pipeline=[load, masks, *(augment if split == "train" else ()), pack],
        )
    return cfg


class _BFloat16Wrapper(OptimWrapper):
    """mmengine's mixed precision refuses a CPU."""

    @contextmanager
    def optim_context(self, model: Any) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield


class _QuickSegformerHead(SegformerHead):
    """The stock head's logits, by the Bayesian heads' quicker fusion."""

    def forward(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.cls_seg(VBLLSegformerHead.features(self, inputs))


def train(cfg: Config, folder: Path, seed: int = 0) -> Network:
    network = Network(folder / "stock.py", folder / f"iter_{cfg.train_cfg.max_iters}.pth")
    if not network.checkpoint.exists():
        folder.mkdir(parents=True, exist_ok=True)
        cfg.randomness.seed = seed
        cfg.dump(network.config)
        # With no file name, since the Runner would write its own copy over the one above.
        cfg = Config(Config.fromfile(network.config).to_dict())
        cfg.update(work_dir=str(folder), resume=True, val_cfg=None, val_dataloader=None, val_evaluator=None)
        cfg.visualizer.name = str(folder)
        runner = Runner.from_cfg(cfg)
        if type(runner.model.decode_head) is SegformerHead:
            runner.model.decode_head.__class__ = _QuickSegformerHead
            if torch.ops.mkldnn._is_mkldnn_bf16_supported():
                runner.optim_wrapper = dict(cfg.optim_wrapper, type=_BFloat16Wrapper)
        runner.train()
    return network


def load_image(model: Any, cfg: Config, path: Path) -> dict[str, Any]:
    """One image, as the arguments of the model's `predict`."""
    packed = Compose([step for step in testing_steps(cfg) if not is_mask_step(step)])(dict(img_path=str(path)))
    return model.data_preprocessor({key: [value] for key, value in packed.items()})


def thinned(batch: dict[str, Any]) -> dict[str, Any]:
    """Have the prediction made at the pixels `THIN` alone. Its values there are those of the whole one."""
    sample = batch["data_samples"][0]
    sample.set_metainfo(dict(ori_shape=tuple(side // 3 for side in sample.ori_shape)))
    return batch


def camvid_files(data: Path, split: str) -> list[tuple[Path, Path]]:
    """Each frame, and its mask."""
    frames = sorted(path for path in (data / split).iterdir() if path.suffix in (".jpg", ".png"))
    return [(frame, data / f"{split}annot" / f"{frame.stem}.png") for frame in frames]


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        text = json.dumps(compute())
        with atomic_write(path) as file:
            file.write(text.encode())
    return json.loads(path.read_text())
