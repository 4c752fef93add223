"""Prepare `fit --add`: join new labels to a few-image model's own, and build its successor."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmengine import Config

from mmseg_vbll.apis.initialisation.joining import JoinedData, join_sources
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.apis.initialisation.sources import read_source, source_of_config
from mmseg_vbll.apis.initialisation.splitting import first_copies, scanned_in
from mmseg_vbll.datasets.settings import testing_steps
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.bayesian_config import copy_for_new_run
from mmseg_vbll.fitting.initial_model import (
    FitOptions,
    InitialModel,
    has_frozen_backbone,
    load_initial_model,
    size_for_classes,
)
from mmseg_vbll.inference.loading import build_model, read_config
from mmseg_vbll.models import UncertaintyEncoderDecoder


@dataclass(frozen=True)
class Round:
    """The model to fit, and the `earlier` one, which `learned` from these images or from near copies."""

    initial: InitialModel
    earlier: UncertaintyEncoderDecoder
    learned: list[Path]
    data: JoinedData


def _with_data(earlier: Config, data: JoinedData) -> Config:
    cfg, datasets, steps = copy_for_new_run(earlier), data.datasets(), testing_steps(earlier)
    if "val" in datasets:
        datasets.setdefault("test", datasets["val"])
    for split, settings in datasets.items():
        # A model from `teach` has no val or test.
        if not cfg.get(f"{split}_dataloader"):
            cfg[f"{split}_dataloader"] = dict(
                sampler=dict(type="DefaultSampler", shuffle=False), dataset=dict(pipeline=steps)
            )
            cfg[f"{split}_cfg"] = dict(type=f"{split.title()}Loop")
            cfg[f"{split}_evaluator"] = dict(type="UncertaintyMetric")
        loader = cfg[f"{split}_dataloader"]
        loader.dataset = settings | dict(metainfo=data.metainfo, pipeline=loader.dataset.pipeline)
    size_for_classes(cfg, len(data.metainfo["classes"]))
    # That was chosen for the earlier last layer.
    cfg.model.pop("keep_labels", None)
    return cfg


def next_round(
    config: Path, checkpoint: Path | None, labels: Sequence[Path], options: FitOptions, confirm: bool
) -> Round:
    """Read the model and all the labels. Nothing is fitted yet."""
    if not has_frozen_backbone(read_config(config)):
        raise ConfigError(
            f"--add is for a model on a frozen backbone, and {config} is a trained network, which learns from new "
            "labels only by training. Join them to its data with `mmseg-vbll init DATA LABELS --out NEW.py`, and "
            "train that."
        )
    if checkpoint is None:
        raise ConfigError(
            f"--add continues from a fitted model, and {config} has no checkpoint. Give the folder that `fit` or "
            f"`teach` wrote, or join the labels first with `mmseg-vbll init {config} LABELS --out NEW.py`."
        )
    if options.second_opinion:
        raise ConfigError("--add does not go with --second-opinion, which is for a trained network. Leave it out.")
    earlier = load_initial_model(config, checkpoint, options)
    sources = [source_of_config(earlier.cfg, InitOptions(config))]
    trained = scanned_in(sources[0].parts, "train")
    for path in labels:
        sources.append(read_source(InitOptions(path, confirm=confirm), sources, alone=False))
    data = join_sources(sources, InitOptions(config), exact=True, fixed=True)
    seen = [*trained, *data.scanned("val")]
    learned = [
        stats.pair.image for stats, first in zip(seen, first_copies(seen), strict=True) if first < len(trained)
    ]
    model = build_model(cfg := _with_data(earlier.cfg, data))
    model.backbone = earlier.model.backbone
    return Round(InitialModel(cfg, model, earlier.saved_meta), earlier.model, learned, data)
