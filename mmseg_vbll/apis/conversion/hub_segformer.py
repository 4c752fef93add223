"""Load a SegFormer in the format of `transformers`, from a folder or from the Hugging Face hub."""

import json
import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mmseg_vbll.compat.extras import require
from mmseg_vbll.errors import CheckpointError

_PROCESSOR_FILE = "preprocessor_config.json"
# SegformerImageProcessor's defaults.
_PROCESSOR = dict(
    do_resize=True,
    size=512,
    resample=2,
    do_rescale=True,
    rescale_factor=1 / 255,
    do_normalize=True,
    image_mean=[0.485, 0.456, 0.406],
    image_std=[0.229, 0.224, 0.225],
)
# In the order of Pillow's numbers for them.
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclass(frozen=True)
class HubSegformer:
    """A loaded source.

    Attributes:
        network: a SegformerForSemanticSegmentation. Without `has_decoder`, its decoder is untrained.
        has_processor: whether the source says how to prepare images.
        mean: of RGB values from 0 to 255, as is `std`.
        resize: the pipeline step that resizes images as the processor does, if it does.
    """

    network: Any
    has_decoder: bool
    has_processor: bool
    mean: list[float]
    std: list[float]
    resize: dict[str, Any] | None


def _settings_folder(source: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists():
        raise CheckpointError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    try:
        return Path(snapshot_download(source, allow_patterns="*config.json"))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{source} is not a folder, and could not be downloaded from the Hugging Face hub "
            f"({str(error).splitlines()[0]}). Check the name and the connection. "
            "A private model needs `hf auth login`."
        ) from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({error}). Give a folder that save_pretrained wrote."
        ) from error


def _load_network(source: str) -> tuple[Any, bool]:
    from safetensors import SafetensorError
    from transformers import SegformerForSemanticSegmentation

    # transformers would advise training an encoder's missing decoder, and only log other gaps.
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        network, report = SegformerForSemanticSegmentation.from_pretrained(
            source, reshape_last_stage=True, weights_only=True, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise CheckpointError(
            f"The weights of {source} are missing or damaged, do not fit its config.json, or hold more than "
            f"tensors ({type(error).__name__}). Download or save the model again."
        ) from error
    finally:
        logger.setLevel(level)
    missing = set(report["missing_keys"])
    decoder = {name for name, _ in network.named_parameters() if name.startswith("decode_head.")}
    has_decoder = not decoder <= missing
    unfit = [name for name in missing if has_decoder or not name.startswith("decode_head.")]
    unfit += [name for name in report["unexpected_keys"] if not name.startswith("classifier.")]
    if unfit:
        raise CheckpointError(
            f"The weights of {source} do not fit its config.json: {len(unfit)} entries are missing or extra, "
            f"such as {min(unfit)}. Give a SegFormer that transformers' own classes saved."
        )
    return network.float().eval(), has_decoder


def _normalisation(processor: dict[str, Any]) -> tuple[list[float], list[float]]:
    scale = processor["rescale_factor"] if processor["do_rescale"] else 1
    pair = (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else (0, 1)
    mean, std = (torch.tensor(values, dtype=torch.float64).expand(3) / scale for values in pair)
    return mean.round(decimals=8).tolist(), std.round(decimals=8).tolist()


def _resize_step(processor: dict[str, Any]) -> dict[str, Any] | None:
    if not processor["do_resize"]:
        return None
    # Early versions of transformers wrote one number for a square.
    size = processor["size"]
    size = dict(height=size, width=size) if isinstance(size, int) else size
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else size
    # Pillow smooths an image as it shrinks it, as the processor does. OpenCV does not.
    return dict(
        type="Resize",
        scale=(int(width), int(height)),
        keep_ratio=False,
        backend="pillow",
        interpolation=_INTERPOLATIONS[processor["resample"]],
    )


def _processor_settings(source: str, folder: Path, preprocessor: str | None) -> tuple[object, dict[str, Any]]:
    """The file that says how to prepare images, and what it says."""
    if preprocessor == "default":
        return preprocessor, {}
    if preprocessor and Path(preprocessor).is_file():
        return preprocessor, _read_settings(Path(preprocessor))
    path = (_settings_folder(preprocessor) if preprocessor else folder) / _PROCESSOR_FILE
    if not path.exists():
        raise CheckpointError(
            f"{preprocessor or source} has no {_PROCESSOR_FILE}, so the size and the normalisation of its images "
            "are unknown. Give --preprocessor the file, folder or hub name of the processor that it was trained "
            "with, or `default` for 512×512 pixels with ImageNet's mean and standard deviation."
        )
    return path, _read_settings(path)


def load_segformer(source: str, preprocessor: str | None) -> HubSegformer:
    require("`mmseg-vbll convert`", "transformers")
    folder = _settings_folder(source)
    kind = _read_settings(folder / "config.json").get("model_type")
    if kind != "segformer":
        raise CheckpointError(f"{source} has model_type={kind!r}. Give a SegFormer or its MiT encoder.")
    path, given = _processor_settings(source, folder, preprocessor)
    if not given.keys() & _PROCESSOR.keys() and preprocessor != "default":
        raise CheckpointError(f"{path} holds no settings of an image processor. Give others with --preprocessor.")
    processor = _PROCESSOR | {name: value for name, value in given.items() if value is not None}
    try:
        (mean, std), resize = _normalisation(processor), _resize_step(processor)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is not a SegformerImageProcessor's ({error!r}). "
            "It needs a `size` with a height and a width, and a mean and a standard deviation for three channels."
        ) from error
    return HubSegformer(*_load_network(source), (folder / _PROCESSOR_FILE).exists(), mean, std, resize)
