"""Describe a run of `predict`, with the hashes that say which rules apply and which runs it continues."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.datasets.provenance import META_KEY
from mmseg_vbll.errors import DataError
from mmseg_vbll.inference.config_masks import stored_mask_spec
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.models import Scorer
from mmseg_vbll.models.scorers import held_out_of
from mmseg_vbll.runs import migrations
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.spec import RunSpec

# Raise this when a release changes the results. Earlier runs can then not be continued.
_RESULTS_VERSION = 1


def _custom_scorer_code(model: LoadedModel) -> list[str]:
    """The source of each module that defines a user's scorer, since editing one changes its maps."""
    sources = []
    for scorer in model.model.modules():
        module = inspect.getmodule(type(scorer))
        if isinstance(scorer, Scorer) and module and not module.__name__.startswith("mmseg_vbll."):
            with suppress(OSError, TypeError):  # as in a notebook
                sources.append(inspect.getsource(module))
    return sources


def _fingerprint(model: LoadedModel, spec: RunSpec) -> str:
    """A hash of everything that changes a file of the run."""
    outputs = [spec.outputs, spec.probs, spec.label_values, model.added_maps, _custom_scorer_code(model)]
    looks = [spec.classes, spec.palette, spec.background, spec.image_format.picture_bands]
    masks = model.masks.as_stored() if spec.settings["labels"] else None
    return hashlib.sha256(json.dumps([_RESULTS_VERSION, model.id, outputs, looks, masks]).encode()).hexdigest()


def _is_id_of(model: LoadedModel, stored_id: str, run: Mapping[str, Any]) -> bool:
    return stored_id == model.id or migrations.is_earlier_id(stored_id, model, run)


def describe_run(model: LoadedModel, out_dir: Path, settings: Mapping[str, Any], **fields: Any) -> RunSpec:
    """`settings` are the command's arguments, and `fields` the `outputs` and `probs` of RunSpec."""
    options = asdict(model.options) | dict(maps=model.added_maps, value_range=model.image_format.value_range)
    spec = RunSpec.of(
        model.dataset_meta,
        zero=model.meta.get(META_KEY, {}).get("labels", {}).get("0"),
        label_values=model.masks.class_values(len(model.classes)) if settings["mask_values"] else None,
        settings=dict(command="predict", **settings, **options),
        image_format=model.image_format,
        masks=stored_mask_spec(model.cfg, model.dataset_meta, model.meta),
        raw_posterior=model.is_plain or not model.model.has_width,
        held_out=held_out_of(model.model),
        objects=model.objects,
        **fields,
    )
    model_id, fingerprint, earlier = model.id, _fingerprint(model, spec), read_run(out_dir)
    # The page's marks and an audit go by the id, so a run keeps the hashes that it has.
    if "model" in earlier and _is_id_of(model, earlier["model"], earlier):
        model_id = earlier["model"]
    stored = earlier.get("fingerprint")
    if stored not in (None, fingerprint) and stored == migrations.earlier_fingerprint(
        model, spec, fields["outputs"]
    ):
        fingerprint = stored
    return replace(spec, model=model_id, fingerprint=fingerprint)


def check_rule(rule: Rule, path: Path, model: LoadedModel, spec: RunSpec) -> None:
    if not _is_id_of(model, rule.model, read_run(path.parent)):
        raise DataError(
            f"{path} was learned for another model or other settings, with {rule.checkpoint}. Use those, "
            "or audit this model with `pick` and `decide`."
        )
    rule.check_background(spec.classes, spec.background)
