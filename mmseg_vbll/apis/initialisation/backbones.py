"""Choose the backbone for `init`, and build it once to check its weights and find its channels."""

import copy
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.compat.extras import require
from mmseg_vbll.compat.revisions import HUB_REVISIONS
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.inference.loading import read_checkpoint, read_config
from mmseg_vbll.models.backbones.dinov2 import read_architecture
from mmseg_vbll.models.windows import LEAST_SIDE

_MIT_URL = "https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/mit_{}_20220624-{}.pth"
# The width, the blocks in each stage, and the hash in the name of OpenMMLab's ImageNet weights.
_MIT = {
    "mit-b0": (32, [2, 2, 2, 2], "7e0fe6dd"),
    "mit-b1": (64, [2, 2, 2, 2], "02e5a6a1"),
    "mit-b2": (64, [3, 4, 6, 3], "66e8bf70"),
    "mit-b3": (64, [3, 4, 18, 3], "13b1141c"),
    "mit-b4": (64, [3, 8, 27, 3], "d588d980"),
    "mit-b5": (64, [3, 6, 40, 3], "658746d9"),
}


@dataclass(frozen=True)
class Backbone:
    """A backbone's settings.

    Attributes:
        fixed_size: the input's side in pixels, if the model accepts only one size.
        frozen_source: a DINOv2's hub name or folder. Its settings depend on the data, so they are made later.
    """

    description: str
    settings: dict[str, Any]
    channels: list[int]
    pretrained: bool = True
    mean: list[float] = field(default_factory=lambda: [123.675, 116.28, 103.53])
    std: list[float] = field(default_factory=lambda: [58.395, 57.12, 57.375])
    fixed_size: int | None = None
    frozen_source: str | None = None


def _build(settings: dict[str, Any], initialised: bool = False) -> Any:
    init_default_scope("mmseg")
    logger = MMLogger.get_current_instance()
    level = logger.level
    # mmengine would print every parameter's name.
    logger.setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng([]):
            # An unusual seed, so that these random weights cannot equal those of a real file.
            torch.manual_seed(827_364)
            backbone = MODELS.build(copy.deepcopy(settings))
            if initialised and settings.get("init_cfg"):
                backbone.init_weights()
        return backbone.eval()
    finally:
        logger.setLevel(level)


def _check_loads(settings: dict[str, Any], untrained: dict[str, Any], weights: Path, name: str) -> None:
    """Raise CheckpointError unless every weight loads. mmengine and timm silently skip names that differ."""
    error = CheckpointError(f"{weights} does not hold the weights of {name}. Give a file that does.")
    try:
        loaded = _build(settings, initialised=True)
    except Exception as cause:  # Each library and file format has errors of its own.
        raise error from cause
    pairs = zip(loaded.parameters(), _build(untrained).parameters(), strict=True)
    if any(torch.equal(ours, random) for ours, random in pairs if ours.ndim > 1 and ours.any()):
        raise error


def _with_local_weights(settings: dict[str, Any], weights: Path, name: str) -> dict[str, Any]:
    source = dict(type="Pretrained", checkpoint=str(weights.resolve()))
    if any(key.startswith("backbone.") for key in read_checkpoint(weights)["state_dict"]):
        source["prefix"] = "backbone."
    _check_loads(settings | dict(init_cfg=source), settings | dict(init_cfg=None), weights, name)
    return settings | dict(init_cfg=source)


def _mit(name: str, weights: Path | None, pretrained: bool) -> Backbone:
    width, blocks, digest = _MIT[name]
    settings: dict[str, Any] = dict(
        type="MixVisionTransformer",
        embed_dims=width,
        num_layers=blocks,
        num_heads=[1, 2, 5, 8],
        drop_path_rate=0.1,
    )
    source = "from random weights"
    if weights is not None:
        settings, source = _with_local_weights(settings, weights, name), f"from {weights}"
    elif pretrained:
        settings["init_cfg"] = dict(type="Pretrained", checkpoint=_MIT_URL.format(name[-2:], digest))
        source = "with ImageNet weights, which `train` downloads from OpenMMLab"
    channels = [width * heads for heads in settings["num_heads"]]
    return Backbone(f"MiT-{name[-2:].upper()}, {source}", settings, channels, pretrained or weights is not None)


def _converted(folder: Path) -> Backbone:
    model = read_config(folder / "config.py", encoder_too=True).to_dict()["model"]
    settings = _with_local_weights(
        model["backbone"], folder / "model.pth", f"the backbone in {folder / 'config.py'}"
    )
    with torch.no_grad():
        levels = _build(settings)(torch.zeros(1, 3, 2 * LEAST_SIDE, 2 * LEAST_SIDE))
    mean, std = (list(model["data_preprocessor"][key]) for key in ("mean", "std"))
    return Backbone(f"the backbone of {folder}", settings, [level.shape[1] for level in levels], True, mean, std)


def _timm(name: str, weights: Path | None, crop: int | None) -> Backbone:
    require(f"--backbone {name}, as a timm model,", "timm", "torchvision")
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise ConfigError(
            f"--backbone {name} is not a timm model, a folder from `convert`, `none`, or mit-b0 to mit-b5. "
            "Try resnet18."
        )
    settings: dict[str, Any] = dict(type="TIMMBackbone", model_name=name, pretrained=False)
    try:
        model = _build(settings).timm_model
        published, levels = model.pretrained_cfg, model.feature_info.out_indices
        fixed_size = published["input_size"][1] if published.get("fixed_input_size") else None
        with torch.no_grad():
            model(torch.zeros(1, 3, fixed_size or 97, fixed_size or 75))
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ConfigError(f"timm's {name} gives no feature maps here ({error}). Choose another model.") from error
    if fixed_size and crop not in (None, fixed_size):
        raise ConfigError(f"{name} takes only crops of {fixed_size}. Leave out --crop.")
    # The decoder works at the first level's resolution, and stride 2 would take four times as long.
    settings["out_indices"] = tuple(levels[-4:])
    chosen = settings | dict(pretrained=True)
    if weights is not None:
        chosen["pretrained_cfg_overlay"] = dict(file=str(weights.resolve()))
        _check_loads(chosen, settings, weights, name)
    elif revision := HUB_REVISIONS.get(published.get("hf_hub_id")):
        chosen["pretrained_cfg_overlay"] = dict(hf_hub_id=f"{published['hf_hub_id']}@{revision}")
    elif not any(published.get(key) for key in ("url", "hf_hub_id")):
        raise ConfigError(f"timm has no trained weights for {name}. Give a file with --weights, or another model.")
    mean, std = ([round(255 * value, 3) for value in published[key]] for key in ("mean", "std"))
    source = f"from {weights}" if weights else "with its trained weights, which `train` downloads"
    return Backbone(
        f"timm's {name}, {source}", chosen, model.feature_info.channels()[-4:], True, mean, std, fixed_size
    )


def _dinov2(name: str, weights: Path | None) -> Backbone:
    if weights is not None:
        raise ConfigError("For DINOv2, give --backbone the folder that holds its files, and leave out --weights.")
    source = name if "/" in name or Path(name).is_dir() else f"facebook/{name.lower().replace('_', '-')}"
    read_architecture(source)
    return Backbone(f"a frozen {source}, with image filters for detail", {}, [], frozen_source=source)


def choose_backbone(options: InitOptions) -> Backbone:
    """Return the backbone that --backbone and --weights name."""
    name, weights = options.backbone, options.weights
    # timm's names for it start with vit_, and a folder from `convert` has config.py.
    if re.match(r"([\w.-]+/)?dinov2", name, re.I) or (Path(name) / "config.json").is_file():
        return _dinov2(name, weights)
    if weights is not None and not weights.is_file():
        raise CheckpointError(f"{weights} is not a file. Give the backbone's weights, or leave out --weights.")
    key = name.lower().replace("_", "-")
    if key in (*_MIT, "none"):
        return _mit(key if key in _MIT else "mit-b0", weights, pretrained=key in _MIT)
    if not (Path(name) / "config.py").is_file():
        return _timm(name, weights, options.crop)
    if weights is not None:
        raise ConfigError(f"--backbone {name} has weights of its own. Leave out --weights.")
    return _converted(Path(name))
