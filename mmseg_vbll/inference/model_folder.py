"""The folder with `config.py` and `model.pth` that `fit`, `teach`, `convert` and the demo write."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import atomic_write, lock_folder, replace_together, write_text

CONFIG, CHECKPOINT = "config.py", "model.pth"


def written_by(config: Path) -> str | None:
    """Return the command that wrote this file as a model folder's config, if one did."""
    text = config.read_bytes() if config.name == CONFIG and config.is_file() else b""
    header = re.search(rb"^\W*Written by `mmseg-vbll (fit|convert|demo|teach)`", text, re.MULTILINE)
    return header[1].decode() if header else None


def model_files(config: str | Path, checkpoint: str | Path | None) -> tuple[Path, Path | None]:
    """Return a model's config and checkpoint. A model folder, or its config alone, stands for both its files."""
    config = Path(config) / CONFIG if Path(config).is_dir() else Path(config)
    if checkpoint is None and written_by(config) in ("fit", "teach") and config.with_name(CHECKPOINT).is_file():
        checkpoint = config.with_name(CHECKPOINT)
    return config, None if checkpoint is None else Path(checkpoint)


class ModelFolder:
    """Writes the folder at `path` for one command, whose name goes into the config's first line."""

    def __init__(self, path: str | Path, command: str) -> None:
        self.path, self._command = Path(path), command
        self.config, self.checkpoint = self.path / CONFIG, self.path / CHECKPOINT
        self.plot = self.path / "vbll_forecast.png"

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Lock the folder. Refuse to replace files, unless the same command wrote them and `overwrite` is set."""
        with lock_folder(self.path):
            existing, command = [file for file in (self.config, self.checkpoint) if file.exists()], self._command
            if existing and written_by(self.config) != command:
                raise DataError(
                    f"{existing[0]} exists and is not from `mmseg-vbll {command}`. Choose another folder."
                )
            if existing and not overwrite:
                raise DataError(
                    f"{self.path} holds an earlier {command}. Choose another folder, or add --overwrite."
                )
            yield

    def save(
        self, cfg: Config, saved: dict[str, Any] | None = None, load_from: bool = True, plot: bytes | None = None
    ) -> None:
        """Write the config, any checkpoint and any forecast's `plot` as one change.

        With `load_from`, training starts from that checkpoint.
        """
        if load_from:
            cfg.load_from = str(self.checkpoint.resolve())
        # mmengine fills in `{{…}}` even inside a string, and writes float("inf") as a bare name.
        source = cfg.pretty_text.replace("{{", r"{\x7b")
        prelude = 'inf = float("inf")\n' if re.search(r"[=\s-]inf\b", source) else ""
        if saved is not None and plot is None:
            self.plot.unlink(missing_ok=True)
        with replace_together(self.path) as new:
            if plot is not None:
                with atomic_write(new / self.plot.name) as file:
                    file.write(plot)
            if saved is not None:
                # torch would turn a full disk's OSError into a RuntimeError about a file position.
                torch.save(saved, weights := io.BytesIO())
                with atomic_write(new / CHECKPOINT) as file:
                    file.write(weights.getbuffer())
            write_text(new / CONFIG, f"# Written by `mmseg-vbll {self._command}`.\n{prelude}{source}")
