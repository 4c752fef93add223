"""Tell whether a checkpoint is of the model that a Runner trains. Its schedule and its losses may differ."""

import filecmp
import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmseg_vbll.compat.configs import parse_config_text
from mmseg_vbll.inference.model_folder import CHECKPOINT
from mmseg_vbll.models.segmentors.checkpoint_checks import mismatched_keys

#: In a checkpoint's meta, the digest of the `load_from` that its run started from.
START_KEY = "vbll_started_from"


def digest_of(load_from: str | None) -> str | None:
    is_local = load_from and Path(load_from).is_file()
    return hashlib.sha256(Path(str(load_from)).read_bytes()).hexdigest() if is_local else None


def _data_root(cfg: Mapping[str, Any]) -> Path | None:
    settings = cfg.get("train_dataloader") or {}
    while settings.get("dataset"):
        settings = settings["dataset"]
    return Path(settings["data_root"]) if settings.get("data_root") else None


def _share_files(then: Path, now: Path) -> bool:
    """Whether one folder may be a copy of the other."""
    files = itertools.islice(filter(Path.is_file, now.rglob("*")), 100)
    names = [path.relative_to(now) for path in files]
    return 2 * len(filecmp.cmpfiles(then, now, names, shallow=False)[0]) >= len(names)


def difference_from(runner: Runner, checkpoint: Mapping[str, Any]) -> str | None:
    """What shows that the checkpoint is from another model's run, if anything does."""
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    meta, saved_cfg = checkpoint["meta"], parse_config_text(checkpoint["meta"].get("cfg"))
    if unfit := mismatched_keys(model.state_dict(), checkpoint["state_dict"]):
        return f"its weights do not fit this config's, such as {unfit[0]}"

    # mmseg's way to resume is to name one of the run's own checkpoints in `load_from`.
    folder, start = Path(runner.work_dir).resolve(), Path(runner._load_from or "")
    is_model_folder = start.name == CHECKPOINT
    if (is_model_folder or not start.resolve().is_relative_to(folder)) and (now := digest_of(runner._load_from)):
        earlier = saved_cfg.get("load_from")
        then = meta.get(START_KEY) or digest_of(earlier)
        if (then and then != now) or (is_model_folder and saved_cfg and not then and not earlier):
            return f"it did not start from the weights in {start}"

    old, new = _data_root(saved_cfg), _data_root(runner.cfg)
    if old and new and old.is_dir() and old.resolve() != new.resolve() and not _share_files(old, new):
        return f"it learned from {old}, and this config reads {new}"
    return None
