"""DINOv2's vision transformer (Oquab et al., 2023) for inference, and the reading of its published files.

`transformers` has it too, but renames its parameters between versions, which would break saved checkpoints.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, normalize, scaled_dot_product_attention

from mmseg_vbll.compat.extras import require
from mmseg_vbll.compat.revisions import HUB_REVISIONS
from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.models.backbones.int8 import has_int8, int8_linear

DEFAULT_SOURCE = "facebook/dinov2-small"
_SETTINGS, _WEIGHTS = "config.json", "model.safetensors"
# The cosines of the position embedding that are kept along each axis: up to four cycles across the image.
_POSITION_COSINES = 9


def _low_pass(positions: Tensor) -> Tensor:
    """Remove the high frequencies of a …×G×G position embedding.

    DINOv2's training crops of 7×7 patches read only some of the embedding's rows and columns. That left a lattice
    of seven cycles in it, which would show in the labels and maps wherever the image is plain.
    """
    side = positions.shape[-1]
    if side <= _POSITION_COSINES:
        return positions
    angles = torch.outer(torch.arange(_POSITION_COSINES) * torch.pi / side, torch.arange(side) + 0.5)
    cosines = normalize(angles.cos(), dim=1)
    return cosines.T @ cosines @ positions @ cosines.T @ cosines


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def extra_repr(self) -> str:
        return f"heads={self.heads}"

    def forward(self, tokens: Tensor, int8: bool = False) -> Tensor:
        run = int8_linear if int8 else nn.Linear.__call__
        qkv = run(self.qkv, self.norm1(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + run(self.proj, scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return tokens + run(self.fc2, gelu(run(self.fc1, self.norm2(tokens))))


class Dinov2(nn.Module):
    """From normalised N×3×H×W images, whose sides are multiples of the patch, to N×C×h×w patch tokens.

    Args:
        width: C.
        depth: the number of blocks.
        heads: the number of attention heads.
        hidden: the width of each block's MLP.
        patch: the side of a patch, in pixels.
        grid: the side of the stored position embedding, in patches.
        int8: on an x86 CPU, multiply in 8-bit integers in every block but the first.
    """

    def __init__(
        self, width: int, depth: int, heads: int, hidden: int, patch: int, grid: int, int8: bool = False
    ) -> None:
        super().__init__()
        self.patch, self.int8 = patch, int8
        self.embed = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, width, grid, grid))
        self.blocks = nn.ModuleList(_Block(width, heads, hidden) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-6)

    def uses_int8(self, images: Tensor) -> bool:
        return self.int8 and has_int8(images)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images)
        size = patches.shape[2:]
        patches = (patches + interpolate(self.positions, size, mode="bicubic")).flatten(2).mT
        tokens = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        for index, block in enumerate(self.blocks):
            # Rounding in the first block does ten times the harm that it does in all the others together.
            tokens = block(tokens, index > 0 and self.uses_int8(images))
        return self.norm(tokens[:, 1:]).unflatten(1, size).movedim(-1, 1)

    def load_published_weights(self, saved: Mapping[str, Tensor]) -> None:
        """Load the tensors of a Hugging Face `model.safetensors`. Each LayerScale is folded into its layer."""
        if f"encoder.layer.{len(self.blocks)}.norm1.weight" in saved:
            raise RuntimeError(f"they have more than {len(self.blocks)} blocks")
        positions = saved["embeddings.position_embeddings"]
        state = dict(
            class_token=saved["embeddings.cls_token"] + positions[:, :1],
            positions=_low_pass(positions[:, 1:].mT.reshape(self.positions.shape)),
        )
        for kind in ("weight", "bias"):
            state[f"embed.{kind}"] = saved[f"embeddings.patch_embeddings.projection.{kind}"]
            state[f"norm.{kind}"] = saved[f"layernorm.{kind}"]
            for index in range(len(self.blocks)):
                block = f"encoder.layer.{index}"
                attention_scale, mlp_scale = (saved[f"{block}.layer_scale{number}.lambda1"] for number in (1, 2))
                if kind == "weight":
                    attention_scale, mlp_scale = attention_scale[:, None], mlp_scale[:, None]
                qkv = [saved[f"{block}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
                layers = dict(
                    norm1=saved[f"{block}.norm1.{kind}"],
                    norm2=saved[f"{block}.norm2.{kind}"],
                    qkv=torch.cat(qkv),
                    proj=attention_scale * saved[f"{block}.attention.output.dense.{kind}"],
                    fc1=saved[f"{block}.mlp.fc1.{kind}"],
                    fc2=mlp_scale * saved[f"{block}.mlp.fc2.{kind}"],
                )
                state |= {f"blocks.{index}.{name}.{kind}": values for name, values in layers.items()}
        self.load_state_dict(state)


def _local_file(source: str, name: str) -> Path:
    """Return the path of a file of a folder or of a hub repository, which is downloaded if need be."""
    require("A DINOv2 network", "transformers")
    from huggingface_hub import hf_hub_download

    if Path(source).exists():
        if not Path(source, name).is_file():
            raise CheckpointError(f"{source} has no {name}. Give a folder with {_SETTINGS} and {_WEIGHTS}.")
        return Path(source, name)
    try:
        return Path(hf_hub_download(source, name, revision=HUB_REVISIONS.get(source)))
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{source} is not a folder, and its {name} could not be downloaded from Hugging Face ({cause}). "
            f"With no connection, copy its {_SETTINGS} and {_WEIGHTS} into a folder, and give that folder instead."
        ) from error


def read_architecture(source: str) -> dict[str, int]:
    """Return the arguments of Dinov2 for a hub name or a folder."""
    path = _local_file(source, _SETTINGS)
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
    path = _local_file(source, _WEIGHTS)
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        # A classifier saves its backbone under this prefix.
        return {name.removeprefix("dinov2."): values.float() for name, values in load_file(path).items()}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged ({error}). Download it again.") from error
