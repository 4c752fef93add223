"""Load the model that `fit` starts from: a stock one, a Bayesian one, or a frozen backbone with no checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_vbll.compat.configs import registered_class
from mmseg_vbll.datasets.joined import join_parts, parts_of, relabelled
from mmseg_vbll.datasets.settings import split_dataset
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.fitting.bayesian_config import (
    HeadSettings,
    bayesian_config,
    bayesian_weights,
    copy_for_new_run,
    fitting_loss,
)
from mmseg_vbll.inference.loading import build_model, build_trained_model, read_checkpoint, read_config
from mmseg_vbll.models import FrozenDinov2, SecondOpinionEncoderDecoder, UncertaintyEncoderDecoder, VBLLDetailHead
from mmseg_vbll.models.backbones.frozen import decoder_width
from mmseg_vbll.models.checkpoint_checks import BAYESIAN_ENTRIES, check_can_predict, mismatched_keys


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit` that shape the model. `second_opinion` is a hub name or a folder."""

    variant: str
    marginal: bool
    keep_labels: bool
    second_opinion: str | None


@dataclass(frozen=True)
class InitialModel:
    """A Bayesian model, its config and its checkpoint's `meta`. `stock_head` is the head it was converted from."""

    cfg: Config
    model: UncertaintyEncoderDecoder
    saved_meta: dict[str, Any]
    stock_head: HeadSettings | None = None


def _builds(settings: object, expected: type) -> bool:
    """Return whether these settings build the class, or a subclass of it."""
    return isinstance(settings, Mapping) and issubclass(registered_class(settings, MODELS), expected)


def _load_stock_weights(model: UncertaintyEncoderDecoder, state: dict[str, Tensor], source: str) -> None:
    if any(name.startswith(BAYESIAN_ENTRIES) for name in state):
        raise CheckpointError(f"{source} is Bayesian already, and the config is not. Give its own config.")
    expected = model.state_dict()
    mismatched = [name for name in mismatched_keys(expected, state) if not name.startswith(BAYESIAN_ENTRIES)]
    check_can_predict(mismatched, source)
    # Entries that only training needs may be missing or of another shape.
    usable = [name for name in state if name in expected and state[name].shape == expected[name].shape]
    model.load_state_dict(expected | {name: state[name] for name in usable})


def _convert_stock(stock: Config, checkpoint: str, options: FitOptions) -> InitialModel:
    cfg = bayesian_config(stock, options.variant, options.marginal)
    cfg.model.keep_labels = options.keep_labels
    model, saved, stock_head = build_model(cfg), read_checkpoint(checkpoint), stock.model.decode_head
    _load_stock_weights(model, bayesian_weights(saved["state_dict"], stock_head, model.decode_head), checkpoint)
    return InitialModel(cfg, model, saved["meta"], stock_head)


def set_classes(cfg: Config, names: Sequence[str], palette: Sequence[Sequence[int]]) -> None:
    """Rename, recolour, add or drop the last classes of a frozen backbone's config, in place."""
    names, palette, plain = list(names), [list(map(int, colour)) for colour in palette], cfg.to_dict()
    for split in ("train", "val", "test"):
        if dataset := split_dataset(plain, split):
            own = dataset["metainfo"]["classes"]
            labels = [label if label < len(names) else None for label in range(len(own))]
            # Answers are read under the classes' present names.
            parts = [
                part
                if part.get("format") == "answers" and "export_names" not in part
                else relabelled(part, own, labels, names)
                for part in parts_of(dataset)
            ]
            metainfo = dataset["metainfo"] | dict(classes=names, palette=palette)
            cfg[f"{split}_dataloader"].dataset = dataset | join_parts(parts) | dict(metainfo=metainfo)
    size_for_classes(cfg, len(names))


def size_for_classes(cfg: Config, count: int) -> None:
    """Size a frozen backbone's head, and drop the variables of `init` that would show other classes."""
    head = cfg.model.decode_head
    head.num_classes, head.channels = count, max(head.channels, decoder_width(count))
    for name in ("classes", "palette", "dataset"):
        cfg.pop(name, None)


def has_frozen_backbone(cfg: Config) -> bool:
    model = cfg.get("model") or {}
    return _builds(model.get("backbone"), FrozenDinov2) and _builds(model.get("decode_head"), VBLLDetailHead)


def _build_frozen(cfg: Config) -> InitialModel:
    backbone, head = cfg.model.get("backbone"), cfg.model.get("decode_head")
    if not (has_frozen_backbone(cfg) and backbone.get("source")):
        raise ConfigError(
            f"{cfg.filename} needs a checkpoint. Give its trained weights, or write a config that needs none with "
            "`mmseg-vbll init DATA --backbone dinov2-small`."
        )
    head.setdefault("loss_decode", fitting_loss(head.get("variant", "het-vbll")))
    model = build_model(cfg)
    model.backbone.init_weights()
    # The fitted checkpoint will hold these weights.
    del backbone["source"]
    return InitialModel(cfg, model, {})


def _refuse_stock_flags(options: FitOptions, config: str | Path) -> None:
    # A second opinion gives the first two something to act on.
    is_idle = {
        "--variant": options.variant != "het-vbll" and not options.second_opinion,
        "--keep-labels": options.keep_labels and not options.second_opinion,
        "--marginal": options.marginal,
    }
    for flag, idle in is_idle.items():
        if idle:
            raise ConfigError(f"{flag} is for a stock model, and {config} is Bayesian. Set it in the config.")


def load_initial_model(config: str | Path, checkpoint: str | Path | None, options: FitOptions) -> InitialModel:
    """Build the model in its Bayesian form, on the CPU. A converted model's posterior is still to be fitted."""
    cfg = read_config(config)
    settings = cfg.get("model", {})
    if options.second_opinion and (checkpoint is None or _builds(settings, SecondOpinionEncoderDecoder)):
        raise ConfigError(
            f"A second opinion goes with the config and checkpoint of one trained network, and {config} has "
            f"{'no checkpoint' if checkpoint is None else 'two'}. Give both, before --second-opinion."
        )
    if "type" in settings and not cfg.get("train_dataloader"):
        raise ConfigError(
            f"{config} has no train_dataloader. Add one, with the images that the model learned from."
        )
    is_bayesian = _builds(settings, UncertaintyEncoderDecoder)
    if "type" not in settings or (checkpoint is not None and not is_bayesian):
        return _convert_stock(cfg, str(checkpoint), options)
    _refuse_stock_flags(options, config)
    cfg = copy_for_new_run(cfg)
    if checkpoint is None:
        return _build_frozen(cfg)
    saved = read_checkpoint(checkpoint)
    return InitialModel(cfg, build_trained_model(cfg, saved["state_dict"], checkpoint), saved["meta"])
