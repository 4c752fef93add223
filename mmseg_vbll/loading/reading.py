"""Read configs and checkpoints, with errors that say what to do."""

import pickle
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner.checkpoint import load_state_dict
from mmseg.models.segmentors import DepthEstimator, EncoderDecoder
from mmseg.registry import MODELS

from mmseg_vbll.datasets.provenance import check_class_order
from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.models import UncertaintyDepthEstimator, UncertaintyEncoderDecoder
from mmseg_vbll.models.segmentors.checkpoint_checks import BAYESIAN_ENTRIES, check_can_predict, unfit_entries


def packaged_config(name: str) -> Path:
    """A file of `configs/`, which a wheel holds inside the package and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / "configs").is_dir() else package.parent) / "configs" / name


def read_config(path: str | Path, encoder_too: bool = False) -> Config:
    if not Path(path).is_file():
        raise ConfigError(f"{path} is not a file. Give the config that the model was trained with.")
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # A config is a program, and can fail in any way.
        raise ConfigError(f"{path} is not a config that mmengine can read ({error!r}). Correct it.") from error
    model = cfg.get("model") or {}
    if not encoder_too and model.get("type") == "EncoderDecoder" and "decode_head" not in model:
        raise ConfigError(
            f"{path} holds an encoder, and no decode head. Train one on it: "
            f"mmseg-vbll init DATA --out CONFIG --backbone {Path(path).parent}"
        )
    return cfg


def read_checkpoint(path: str | Path) -> dict:
    if not Path(path).is_file():
        raise CheckpointError(f"{path} is not a file. Give a checkpoint from the training's work folder.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise CheckpointError(
            f"{path} is damaged, is no checkpoint, or holds more than weights and plain data. "
            "Give a whole checkpoint that mmengine saved."
        ) from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{path} holds no named weights. Give a checkpoint that mmengine saved.")
    state = checkpoint.get("state_dict", checkpoint)
    # Weights that were saved from inside a distributed wrapper have this prefix.
    state = {str(name).removeprefix("module."): value for name, value in state.items() if torch.is_tensor(value)}
    return dict(state_dict=state, meta=checkpoint.get("meta") or {})


def choose_device(device: str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"torch cannot use the device {device!r} here. Try --device cpu.") from error


def remove_downloads(model: dict[str, Any]) -> None:
    """Take pretrained weights out of a model's settings, since a checkpoint will replace them."""
    model.pop("pretrained", None)
    backbone = model.get("backbone", {})
    if str(backbone.get("type")).endswith("TIMMBackbone"):
        backbone.update(pretrained=False, checkpoint_path="")
    elif isinstance(backbone.get("pretrained"), str):
        backbone["pretrained"] = None
    if isinstance(backbone.get("init_cfg"), dict) and backbone["init_cfg"].get("type") == "Pretrained":
        backbone["init_cfg"] = None


def build_model(cfg: Config) -> Any:
    """The config's model, for one process and for a checkpoint to fill."""
    remove_downloads(cfg.model)
    init_default_scope(cfg.get("default_scope") or "mmseg")
    return revert_sync_batchnorm(MODELS.build(cfg.model)).eval()


def _named_in(cfg: Config) -> dict[str, Any]:
    """What the config itself says of the classes."""
    loaders = (cfg.get(f"{split}_dataloader") or {} for split in ("test", "val", "train"))
    datasets = (plain_datasets(loader["dataset"])[0] for loader in loaders if loader.get("dataset"))
    return dict(next(datasets, {}).get("metainfo") or {})


def _is_plain(model: Any) -> bool:
    return isinstance(model, EncoderDecoder) and not isinstance(model, DepthEstimator)


def load_model(config: str | Path, checkpoint: str | Path, device: str | None, any_kind: bool = False) -> Any:
    """As mmseg's `init_model`, but it refuses a checkpoint that does not fit, and downloads nothing.

    With `any_kind`, the model may also be a plain segmentor, or our depth estimator.
    """
    cfg, saved = read_config(config), read_checkpoint(checkpoint)
    if "model" not in cfg:
        raise ConfigError(f"{config} has no `model`. Give the config that the model was trained with.")
    model = build_model(cfg)
    is_depth = isinstance(model, UncertaintyDepthEstimator)
    if not (isinstance(model, UncertaintyEncoderDecoder) or (any_kind and (is_depth or _is_plain(model)))):
        raise ConfigError(
            f"{config} builds {type(model).__name__}, which gives no uncertainty. "
            "Run `mmseg-vbll fit` on it, or use a config with model.type='UncertaintyEncoderDecoder'."
        )
    # NYU's classes are kinds of room, which a depth model does not predict.
    meta = {} if is_depth else saved["meta"].get("dataset_meta")
    if meta is None or not (is_depth or meta.get("classes")):
        raise CheckpointError(
            f"{checkpoint} has no class names in meta.dataset_meta. Give one that mmengine saved."
        )
    if not hasattr(model.decode_head, "posterior") and any(
        n.startswith(BAYESIAN_ENTRIES) for n in saved["state_dict"]
    ):
        raise CheckpointError(f"{checkpoint} is Bayesian, and does not fit the config {config}. Use its own.")
    check_can_predict(unfit_entries(model.state_dict(), saved["state_dict"]), str(checkpoint))
    load_state_dict(model, saved["state_dict"])
    named = _named_in(cfg)
    check_class_order(saved["meta"], named.get("classes", ()), checkpoint)
    # Classes may be given better names and colours after training.
    meta = meta | {
        key: named[key]
        for key in ("classes", "palette")
        if 0 < len(named.get(key, ())) == len(meta.get("classes", ()))
    }
    model.cfg, model.dataset_meta, model.checkpoint_meta = cfg, meta, saved["meta"]
    if not is_depth and len(model.dataset_meta["classes"]) != max(model.num_classes, 2):
        raise CheckpointError(
            f"{checkpoint} names {len(model.dataset_meta['classes'])} classes, but its head has "
            f"{model.num_classes}. Train with num_classes equal to the number of the dataset's classes."
        )
    return model.to(choose_device(device))
