"""DINOv2's vision transformer (Oquab et al., 2023), for inference.

`transformers` has it too, but renames its parameters between versions, which would break saved checkpoints.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, normalize, scaled_dot_product_attention

# The cosines of the position embedding that are kept along each axis: up to four cycles across the image.
_POSITION_COSINES = 9


def without_lattice(positions: Tensor) -> Tensor:
    """A …×G×G position embedding without its high frequencies.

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

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + self.proj(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return tokens + self.fc2(gelu(self.fc1(self.norm2(tokens))))


class Dinov2(nn.Module):
    """From normalised N×3×H×W images, whose sides are multiples of the patch, to N×C×h×w patch tokens.

    Args:
        width: C.
        depth: the number of blocks.
        heads: the number of attention heads.
        hidden: the width of each block's MLP.
        patch: the side of a patch, in pixels.
        grid: the side of the stored position embedding, in patches.
    """

    def __init__(self, width: int, depth: int, heads: int, hidden: int, patch: int, grid: int) -> None:
        super().__init__()
        self.patch = patch
        self.embed = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, width, grid, grid))
        self.blocks = nn.Sequential(*(_Block(width, heads, hidden) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images)
        size = patches.shape[2:]
        patches = (patches + interpolate(self.positions, size, mode="bicubic")).flatten(2).mT
        tokens = self.blocks(torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], dim=1))
        return self.norm(tokens[:, 1:]).unflatten(1, size).movedim(-1, 1)

    def load_published_weights(self, saved: Mapping[str, Tensor]) -> None:
        """Load the tensors of a Hugging Face `model.safetensors`. Each LayerScale joins the layer before it."""
        if f"encoder.layer.{len(self.blocks)}.norm1.weight" in saved:
            raise RuntimeError(f"they have more than {len(self.blocks)} blocks")
        positions = saved["embeddings.position_embeddings"]
        state = dict(
            class_token=saved["embeddings.cls_token"] + positions[:, :1],
            positions=without_lattice(positions[:, 1:].mT.reshape(self.positions.shape)),
        )
        for kind in ("weight", "bias"):
            state[f"embed.{kind}"] = saved[f"embeddings.patch_embeddings.projection.{kind}"]
            state[f"norm.{kind}"] = saved[f"layernorm.{kind}"]
            for index in range(len(self.blocks)):
                block = f"encoder.layer.{index}"
                first, second = (saved[f"{block}.layer_scale{number}.lambda1"] for number in (1, 2))
                if kind == "weight":
                    first, second = first[:, None], second[:, None]
                qkv = [saved[f"{block}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
                own = dict(
                    norm1=saved[f"{block}.norm1.{kind}"],
                    norm2=saved[f"{block}.norm2.{kind}"],
                    qkv=torch.cat(qkv),
                    proj=first * saved[f"{block}.attention.output.dense.{kind}"],
                    fc1=saved[f"{block}.mlp.fc1.{kind}"],
                    fc2=second * saved[f"{block}.mlp.fc2.{kind}"],
                )
                state |= {f"blocks.{index}.{name}.{kind}": values for name, values in own.items()}
        self.load_state_dict(state)
