"""The folder with `config.py` and `model.pth` that `fit`, `convert` and the demo write."""

import re
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.atomic import atomic_write, write_text


class ModelFolder:
    """Refuses at once to replace files, unless the same command wrote them and `overwrite` is set."""

    def __init__(self, path: str | Path, command: str, overwrite: bool) -> None:
        self.config, self.checkpoint = Path(path) / "config.py", Path(path) / "model.pth"
        self._header = f"# Written by `mmseg-vbll {command}`."
        taken = [file for file in (self.config, self.checkpoint) if file.exists()]
        if taken and not (self.config.is_file() and self.config.read_bytes().startswith(self._header.encode())):
            raise DataError(f"{taken[0]} exists and is not from `mmseg-vbll {command}`. Choose another folder.")
        if taken and not overwrite:
            raise DataError(f"{path} holds an earlier {command}. Choose another folder, or add --overwrite.")

    def save_config(self, cfg: Config) -> None:
        # mmengine fills in `{{…}}` even inside a string, and writes float("inf") as a bare name.
        source = cfg.pretty_text.replace("{{", r"{\x7b")
        prelude = 'inf = float("inf")\n' if re.search(r"[=\s-]inf\b", source) else ""
        write_text(self.config, f"{self._header}\n{prelude}{source}")

    def save(self, cfg: Config, saved: dict[str, Any], load_from: bool = True) -> None:
        """Write both files. With `load_from`, training with the config starts from the checkpoint."""
        if load_from:
            cfg.load_from = str(self.checkpoint.resolve())
        # The checkpoint is renamed last, so that a failed write leaves an earlier pair as it was.
        with atomic_write(self.checkpoint) as weights:
            torch.save(saved, weights)
            weights.flush()
            self.save_config(cfg)
