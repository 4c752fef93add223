"""Read configs and checkpoints, and build a model from them."""

import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner.checkpoint import load_state_dict
from mmseg.models.segmentors import DepthEstimator, EncoderDecoder
from mmseg.registry import MODELS

from mmseg_vbll.compat.configs import accepting_byte_order_marks
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.inference.lazy_configs import as_text_config
from mmseg_vbll.io.atomic import FULL_DISK, finish_replacing
from mmseg_vbll.models import UncertaintyDepthEstimator
from mmseg_vbll.models.checkpoint_checks import BAYESIAN_ENTRIES, check_can_predict, mismatched_keys


def packaged_config(name: str) -> Path:
    """A file of `configs/`, which a wheel holds inside the package and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / "configs").is_dir() else package.parent) / "configs" / name


def read_config(path: str | Path, encoder_too: bool = False) -> Config:
    """Read a text or pure-Python config as a text one. With `encoder_too`, it needs no decode head."""
    finish_replacing(Path(path).parent)
    if not Path(path).is_file():
        raise ConfigError(f"{path} is not a file. Give the config that the model was trained with.")
    try:
        with accepting_byte_order_marks():
            cfg = as_text_config(Config.fromfile(path))
    except Exception as error:  # A config is a program, and can fail in any way.
        if isinstance(error, OSError) and error.errno in FULL_DISK:  # mmengine runs a temporary copy.
            raise OSError(error.errno, error.strerror, tempfile.gettempdir()) from error
        raise ConfigError(f"{path} is not a config that mmengine can read ({error!r}). Correct it.") from error
    model = cfg.get("model") or {}
    if not encoder_too and model.get("type") == "EncoderDecoder" and "decode_head" not in model:
        raise ConfigError(
            f"{path} holds an encoder, and no decode head. Train one on it: "
            f"mmseg-vbll init DATA --out CONFIG --backbone {Path(path).parent}"
        )
    return cfg


def _with_dataset_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """mmseg 0.x stored CLASSES and PALETTE, as tuples, arrays or None, where 1.x stores `dataset_meta`."""
    if meta.get("dataset_meta") or meta.get("CLASSES") is None:
        return meta
    classes, palette = np.atleast_1d(meta["CLASSES"]).tolist(), meta.get("PALETTE")
    colours = {} if palette is None else dict(palette=np.asarray(palette).astype(int).tolist())
    return meta | dict(dataset_meta=dict(classes=classes, **colours))


def read_checkpoint(path: str | Path) -> dict:
    """The `state_dict` and `meta` of a checkpoint from mmseg 0.x or 1.x, or of a bare state dict."""
    finish_replacing(Path(path).parent)
    if not Path(path).is_file():
        raise CheckpointError(f"{path} is not a file. Give a checkpoint from the training's work folder.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise CheckpointError(
            f"{path} is damaged, is not a checkpoint, or holds more than weights and plain data. "
            "Give a whole checkpoint that mmengine saved."
        ) from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{path} holds no named weights. Give a checkpoint that mmengine saved.")
    state = checkpoint.get("state_dict", checkpoint)
    # Weights that were saved from inside a distributed wrapper have this prefix.
    state = {str(name).removeprefix("module."): value for name, value in state.items() if torch.is_tensor(value)}
    return dict(state_dict=state, meta=_with_dataset_meta(dict(checkpoint.get("meta") or {})))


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
    """Build the config's model for one process, in eval mode, without downloading weights."""
    remove_downloads(cfg.model)
    init_default_scope(cfg.get("default_scope") or "mmseg")
    return revert_sync_batchnorm(MODELS.build(cfg.model)).eval()


def build_trained_model(cfg: Config, state: Mapping[str, torch.Tensor], source: object) -> Any:
    """Build the config's model with these weights, and refuse them if they do not fit. `source` names them."""
    if "model" not in cfg:
        raise ConfigError(f"{cfg.filename} has no `model`. Give the config that the model was trained with.")
    model = build_model(cfg)
    stock_depth = isinstance(model, DepthEstimator) and not isinstance(model, UncertaintyDepthEstimator)
    if stock_depth or not isinstance(model, EncoderDecoder):
        raise ConfigError(
            f"{cfg.filename} builds {type(model).__name__}, which gives no uncertainty. "
            "Use a config with model.type='UncertaintyEncoderDecoder', or 'EncoderDecoder'."
        )
    expected = model.state_dict()
    is_plain = not any(".posterior." in name for name in expected)
    if is_plain and any(name.startswith(BAYESIAN_ENTRIES) for name in state):
        raise CheckpointError(f"{source} is Bayesian, and does not fit the config {cfg.filename}. Use its own.")
    check_can_predict(mismatched_keys(expected, state), str(source))
    load_state_dict(model, state)
    return model
