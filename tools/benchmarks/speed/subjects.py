"""The models and pictures that are measured."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import PixelData
from PIL import Image

from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.datasets.demo_scenes import draw_scene
from mmseg_vbll.inference.loading import build_model, packaged_config, read_checkpoint
from speed.trained import trained

from mmseg.structures import SegDataSample  # isort: skip (mmseg cannot be imported before mmseg_vbll)

_CONFIG = "segformer/segformer_mit-b0-het-vbll_8xb1-160k_cityscapes-1024x1024.py"
_PER_CLASS = ("decode_head.conv_seg.", "decode_head.posterior.weights.", "decode_head.posterior.noise.")


def _repeated(checkpoint: Path, classes: int) -> dict[str, torch.Tensor]:
    """The checkpoint's classes are repeated, a little shifted, until there are that many."""
    state = read_checkpoint(checkpoint)["state_dict"]
    repeats, own = np.divmod(np.arange(classes), len(state["decode_head.conv_seg.bias"]))
    state = {name: values[own] if name.startswith(_PER_CLASS) else values for name, values in state.items()}
    state["decode_head.conv_seg.bias"] -= torch.from_numpy(repeats)
    return state


def set_calibration(model: Any) -> None:
    """Give a model `unknown` and a width, as `fit` does. Any values take the same time."""
    model.unknown_scorer.set_state(weights=torch.tensor([1.0, 1, 0, 0, 0, 0]), quantiles=torch.arange(8.0))
    model.width.set_state(factor=torch.tensor(2.0))


@dataclass(frozen=True)
class Subjects:
    """`checkpoint` is a trained Het-VBLL SegFormer-B0's, and `images` a folder. Either may be absent.

    With `camvid`, the weights of other networks and last layers are trained on it, and kept in `cache`.
    """

    checkpoint: Path | None
    images: Path | None
    device: str
    camvid: Path | None = None
    cache: Path = Path("work_dirs/speed")

    def config(self, classes: int, bayesian: bool = True) -> Config:
        """The Cityscapes recipe: 1024×1024 windows that slide by 768."""
        cfg = Config.fromfile(packaged_config(_CONFIG))
        cfg.model.decode_head.num_classes = classes
        if bayesian:
            cfg.model.decode_head.dataset_size = 3e6
            return cfg
        cfg.model.type = "EncoderDecoder"
        cfg.model.decode_head.update(type="SegformerHead", loss_decode=dict(type="CrossEntropyLoss"))
        del (
            cfg.model["config_version"],
            cfg.model.decode_head["prior_scale"],
            cfg.model.decode_head["noise_prior_scale"],
        )
        return cfg

    def weights(self, classes: int) -> dict[str, torch.Tensor]:
        if self.checkpoint is None:
            return self._untrained(classes)
        return _repeated(self.checkpoint, classes)

    def _untrained(self, classes: int) -> dict[str, torch.Tensor]:
        """Random weights, with variances of the size that training leaves, and with novelty."""
        torch.manual_seed(0)
        model = build_model(self.config(classes))
        head = model.decode_head
        for module in model.modules():
            module.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(2, 3, 128, 128))
            head.conv_seg.weight.normal_(0, 0.2)
            head.posterior.noise.mean[:, -1] = -2.3
            head.fit_novelty(torch.rand(1024, sum(head.novelty.widths)), torch.ones(1024))
        return model.state_dict()

    def model(self, classes: int, bayesian: bool = True, **settings: Any) -> Any:
        cfg = self.config(classes, bayesian)
        cfg.model.update(settings)
        return self._loaded(cfg, self.weights(classes))

    def trained_model(self, name: str, layer: str | None, classes: int = 19) -> Any:
        """One of `trained`'s networks, with the windows of the Cityscapes recipe."""
        assert self.camvid is not None
        network = trained(name, layer, self.camvid, self.cache)
        cfg = Config.fromfile(network.config)
        cfg.model.decode_head.num_classes, cfg.model.test_cfg = classes, self.config(classes).model.test_cfg
        cfg.model.data_preprocessor = self.config(classes).model.data_preprocessor
        return self._loaded(cfg, _repeated(network.checkpoint, classes))

    def _loaded(self, cfg: Config, weights: dict[str, torch.Tensor]) -> Any:
        model = build_model(cfg)
        model.load_state_dict({name: weights.get(name, own) for name, own in model.state_dict().items()})
        if hasattr(model, "unknown_scorer"):
            set_calibration(model)
        return model.to(self.device)

    def picture(self, height: int, width: int) -> np.ndarray:
        """An RGB mosaic of generated scenes, or of the images at half size, as the CamVid configs see them."""
        rng = np.random.default_rng(0)
        paths = find_inputs([self.images]).images if self.images else []
        mosaic, top = Image.new("RGB", (width, height)), 0
        while top < height:
            left = 0
            while left < width:
                path = paths[rng.integers(len(paths))] if paths else None
                tile = Image.open(path).reduce(2) if path else Image.fromarray(draw_scene(rng, True).image)
                mosaic.paste(tile, (left, top))
                left += tile.width
            top += tile.height
        return np.array(mosaic)

    def batch(self, count: int, height: int, width: int, classes: int) -> dict[str, Any]:
        """Pictures with blocky random masks, as a data loader packs them."""
        image = torch.from_numpy(self.picture(height, width)).permute(2, 0, 1).flip(0).contiguous()
        labels = torch.randint(classes, (1, height // 8, width // 8), dtype=torch.uint8)
        labels = labels.repeat_interleave(8, 1).repeat_interleave(8, 2).long()
        meta = dict(ori_shape=(height, width), img_shape=(height, width))
        samples = [SegDataSample(gt_sem_seg=PixelData(data=labels), metainfo=meta) for _ in range(count)]
        return dict(inputs=[image] * count, data_samples=samples)
