"""The base class of scorers that learn tensors from data."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.models.scorers.base import Scorer


class FittedScorer(Scorer):
    """Its buffers exist only once it is fitted or loaded, so a checkpoint may lack them or give them any size."""

    #: The names of the buffers.
    state: ClassVar[tuple[str, ...]]
    #: The version of their meaning, which checkpoints store beside them.
    version: ClassVar[int] = 1
    format_version: Tensor | None
    _on_device: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_on_device", torch.empty(0), persistent=False)
        self.reset()

    def reset(self) -> None:
        """Forget what was fitted."""
        for name in (*self.state, "format_version"):
            self.register_buffer(name, None)

    def set_state(self, **tensors: Tensor) -> None:
        for name, values in (dict(format_version=torch.tensor(self.version)) | tensors).items():
            self.register_buffer(name, values.detach().to(self._on_device.device, copy=True))

    def is_ready(self, head: Any) -> bool:
        return self.format_version is not None

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        self.reset()
        version = state_dict.get(f"{prefix}format_version")
        if version is not None:
            if version > self.version or any(prefix + name not in state_dict for name in self.state):
                raise CheckpointError(
                    f"The checkpoint's {type(self).__name__} is incomplete, or newer than format {self.version}. "
                    "Upgrade mmseg-vbll."
                )
            self.set_state(**{name: state_dict[prefix + name] for name in self.state})
        super()._load_from_state_dict(state_dict, prefix, *args)
