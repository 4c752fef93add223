"""Turn a SegFormer in the format of `transformers` into an mmseg config and checkpoint."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from torch import Tensor

from mmseg_vbll.apis.conversion.data_config import (
    check_same_classes,
    dataset_classes,
    remove_model,
    replace_resizing,
)
from mmseg_vbll.apis.conversion.hub_segformer import (
    HubSegformer,
    backbone_settings,
    head_settings,
    load_segformer,
    translated_weights,
)
from mmseg_vbll.compat.configs import import_plugin
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.fitting.bayesian_config import with_logit_for_each_class
from mmseg_vbll.inference.class_names import default_palette
from mmseg_vbll.inference.loading import build_model, read_config
from mmseg_vbll.inference.model_folder import ModelFolder

# Relative to the largest output, or absolute if that is under 1.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ConvertResult:
    """What `convert` wrote.

    Attributes:
        config: the plain model's config.
        checkpoint: its weights.
        has_decoder: False if the source is an encoder alone.
        has_processor: False if the source does not say how to prepare images, so that `preprocessor` did.
        difference: the largest difference from transformers' logits, or encoder features, on a test image.
    """

    config: Path
    checkpoint: Path
    has_decoder: bool
    has_processor: bool
    difference: float


def _source_classes(network: Any, source: str) -> dict[str, Any]:
    """Return the `classes`, the `palette` and any `background`, from the network's `id2label`."""
    labels = network.config.id2label
    if sorted(labels) != list(range(len(labels))):
        raise CheckpointError(
            f"The id2label of {source} does not count from 0 to {len(labels) - 1}, as its logits do. "
            "Correct it in config.json."
        )
    names = [str(labels[index]) for index in range(len(labels))]
    meta: dict[str, Any] = dict(classes=names)
    if len(names) == 1:  # A single logit is that of a foreground class.
        meta = dict(classes=["background", *names], background=0)
    return meta | dict(palette=default_palette(meta["classes"]))


def _config(hub: HubSegformer, source: str, classes: int, data: Config | None, keep_pipelines: bool) -> Config:
    """Build the config. It has a decode head even if the source has none."""
    preprocessor = dict(type="SegDataPreProcessor", bgr_to_rgb=True, mean=hub.mean, std=hub.std)
    backbone, head = backbone_settings(hub.network, source), head_settings(hub.network, classes)
    model: dict[str, Any] = dict(type="EncoderDecoder", backbone=backbone, decode_head=head, train_cfg={})
    steps = [dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]
    cfg = Config(copy.deepcopy(data.to_dict()) if data else dict(default_scope="mmseg", test_pipeline=steps))
    data_model = cfg.get("model") or {}
    remove_model(cfg)
    padding = data_model.get("data_preprocessor") or {}
    head["ignore_index"] = data_model.get("decode_head", {}).get("ignore_index", 255)
    preprocessor["seg_pad_val"] = padding.get("seg_pad_val", head["ignore_index"])

    # An encoder's size is that of its pretraining, which says nothing about the data.
    if hub.resize and hub.has_decoder and not keep_pipelines:
        replace_resizing(cfg, hub.resize)
        preprocessor["size"], model["test_cfg"] = hub.resize["scale"][::-1], dict(mode="whole")
    else:
        preprocessor |= {name: padding[name] for name in ("size", "size_divisor", "test_cfg") if name in padding}
        model["test_cfg"] = data_model.get("test_cfg") or dict(mode="whole")
    cfg.model = dict(model, data_preprocessor=preprocessor)
    import_plugin(cfg)
    return cfg


@torch.no_grad()
def _checked_difference(hub: HubSegformer, cfg: Config, state: dict[str, Tensor], source: str) -> float:
    """Return the largest difference between the two networks on a random image. Refuse a large one."""
    model = build_model(copy.deepcopy(cfg))
    images = torch.randn(1, 3, 96, 136, generator=torch.Generator().manual_seed(0))
    advice = "Report it, with your version of transformers."
    try:
        model.load_state_dict(state if hub.has_decoder else model.state_dict() | state)
    except RuntimeError as error:
        raise CheckpointError(f"The weights of {source} could not be translated ({error}). {advice}") from error
    if hub.has_decoder:
        converted, original = model(images), hub.network(images).logits
        converted = converted.diff(dim=1) if original.shape[1] == 1 else converted
    else:
        converted, original = model.backbone(images)[-1], hub.network.segformer(images).last_hidden_state
    if not original.isfinite().all():
        raise CheckpointError(f"{source} gives NaN or infinity. Give a checkpoint from before training diverged.")
    difference = float((converted - original).abs().max())
    if not difference <= _TOLERANCE * max(1, float(original.abs().max())):
        raise CheckpointError(f"Once converted, {source} differs from the original by {difference:.1e}. {advice}")
    return difference


def convert(
    source: str | Path,
    out_dir: str | Path,
    *,
    data: str | Path | None = None,
    keep_pipelines: bool = False,
    overwrite: bool = False,
    preprocessor: str | Path | None = None,
) -> ConvertResult:
    """Write `config.py` and `model.pth` to `out_dir`, after checking that they give the source's outputs.

    Args:
        source: a name on the Hugging Face hub, or a folder that `save_pretrained` wrote.
        out_dir: where to write.
        data: a config whose datasets and schedule to take, which `fit` and `train` need.
        keep_pipelines: resize, crop and slide windows as `data` does, and not as the source's processor.
        overwrite: replace an earlier conversion in `out_dir`.
        preprocessor: the file, folder or hub name that says how to prepare images, in place of the source's.
            'default' takes transformers' defaults.
    """
    source, folder = str(source), ModelFolder(out_dir, "convert")
    if keep_pipelines and data is None:
        raise ConfigError("--keep-pipelines keeps those of another config. Name it with --data.")
    with folder.claim(overwrite):
        data_cfg = None if data is None else read_config(data)
        classes = None if data_cfg is None else dataset_classes(data_cfg)
        hub = load_segformer(source, str(preprocessor) if preprocessor else None)
        state = translated_weights(hub.network)
        if hub.has_decoder:
            source_classes = _source_classes(hub.network, source)
            classes = classes or source_classes
            check_same_classes(source_classes["classes"], classes["classes"], source, str(data))
            state = with_logit_for_each_class(
                state, dict(out_channels=hub.network.config.num_labels, threshold=0.5)
            )
        else:
            state = {name: values for name, values in state.items() if name.startswith("backbone.")}

        cfg = _config(hub, source, len(classes["classes"]) if classes else 2, data_cfg, keep_pipelines)
        difference = _checked_difference(hub, cfg, state, source)
        if classes is None:
            del cfg.model["decode_head"]
        folder.save(cfg, dict(meta=dict(dataset_meta=classes) if classes else {}, state_dict=state))
    return ConvertResult(folder.config, folder.checkpoint, hub.has_decoder, hub.has_processor, difference)
