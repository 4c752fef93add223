"""The networks that are timed. Each is trained briefly on CamVid, once, and found again on later runs."""

from pathlib import Path
from typing import Any

from mmengine import Config

from mmseg_vbll.inference.loading import packaged_config
from quality.networks import Network, train

_RESNET = dict(type="TIMMBackbone", model_name="resnet18.a1_in1k", pretrained=True, out_indices=(1, 2, 3, 4))
_HEAD = dict(num_classes=11, channels=128, norm_cfg=dict(type="BN"), loss_decode=dict(type="CrossEntropyLoss"))
#: Each network's training steps, and what it changes in the model of the CamVid config.
NETWORKS: dict[str, tuple[int, dict[str, Any]]] = {
    "SegFormer-B0": (400, {}),
    "UPerNet": (
        50,
        dict(
            backbone=_RESNET,
            decode_head=dict(_HEAD, type="UPerHead", in_channels=[64, 128, 256, 512], in_index=[0, 1, 2, 3]),
        ),
    ),
    "DeepLabV3+": (
        50,
        dict(
            backbone=dict(_RESNET, output_stride=16),
            decode_head=dict(
                _HEAD,
                type="DepthwiseSeparableASPPHead",
                in_channels=512,
                in_index=3,
                dilations=(1, 6, 12, 18),
                c1_in_channels=64,
                c1_channels=12,
            ),
        ),
    ),
}
#: The options of `fit` for each last layer.
LAYERS: dict[str, dict[str, Any]] = {
    "het-vbll": {},
    "vbll": dict(variant="vbll"),
    "t-vbll": dict(variant="t-vbll"),
    "marginal": dict(marginal=True),
}


def trained(name: str, layer: str | None, camvid: Path, cache: Path) -> Network:
    """The stock network or, given one of `LAYERS`, what `fit` makes of it."""
    steps, changes = NETWORKS[name]
    cfg = Config.fromfile(packaged_config("segformer/segformer_mit-b0_1xb4-3k_camvid-180x240.py"))
    for part, settings in changes.items():
        cfg.model[part] = settings
    cfg.train_cfg.max_iters = cfg.param_scheduler[-1].end = steps
    cfg.param_scheduler[0].end = cfg.param_scheduler[-1].begin = steps // 20
    # A quarter of the config's crop, which takes a quarter of the time.
    cfg.model.data_preprocessor.size = cfg.train_dataloader.dataset.pipeline[3].crop_size = (96, 128)
    for split in ("train", "val", "test"):
        cfg[f"{split}_dataloader"].dataset.data_root = str(camvid.resolve())
    stock = train(cfg, cache / name)
    return stock if layer is None else stock.fitted(layer, **LAYERS[layer])
