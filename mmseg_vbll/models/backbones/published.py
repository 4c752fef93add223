"""Read a DINOv2 in Hugging Face's format, from the hub or from a folder."""

import json
from pathlib import Path

from torch import Tensor

from mmseg_vbll.compat.extras import require
from mmseg_vbll.errors import CheckpointError

DEFAULT_SOURCE = "facebook/dinov2-small"
_SETTINGS, _WEIGHTS = "config.json", "model.safetensors"


def _find(source: str, name: str) -> Path:
    require("A DINOv2 network", "transformers")
    from huggingface_hub import hf_hub_download

    if Path(source).exists():
        if not Path(source, name).is_file():
            raise CheckpointError(f"{source} has no {name}. Give a folder with {_SETTINGS} and {_WEIGHTS}.")
        return Path(source, name)
    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{source} is not a folder, and its {name} could not be downloaded from Hugging Face ({cause}). "
            f"With no connection, copy its {_SETTINGS} and {_WEIGHTS} into a folder, and give that folder instead."
        ) from error


def read_architecture(source: str) -> dict[str, int]:
    """The arguments of Dinov2."""
    path = _find(source, _SETTINGS)
    try:
        settings = json.loads(path.read_bytes())
        # Its other settings, and the values at which Dinov2 computes the same function.
        fixed = dict(use_swiglu_ffn=False, hidden_act="gelu", layer_norm_eps=1e-6, qkv_bias=True, num_channels=3)
        for name, value in (dict(model_type="dinov2") | fixed).items():
            if settings.get(name, fixed.get(name)) != value:
                raise ValueError(f"it has {name}={settings.get(name)!r}")
        return dict(
            width=settings["hidden_size"],
            depth=settings["num_hidden_layers"],
            heads=settings["num_attention_heads"],
            hidden=int(settings["hidden_size"] * settings["mlp_ratio"]),
            patch=settings["patch_size"],
            grid=settings["image_size"] // settings["patch_size"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} does not describe a supported network ({error}). Give facebook/dinov2-small, -base or "
            "-large, or a fine-tuned copy of one."
        ) from error


def read_weights(source: str) -> dict[str, Tensor]:
    path = _find(source, _WEIGHTS)
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        # A classifier saves its backbone under this prefix.
        return {name.removeprefix("dinov2."): values.float() for name, values in load_file(path).items()}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged ({error}). Download it again.") from error
