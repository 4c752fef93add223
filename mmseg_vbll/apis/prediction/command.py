"""Labels, uncertainty maps and the review page for any images."""

import functools
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.apis.prediction.processes import Processes, is_one_of_several, join_processes, use_own_gpu
from mmseg_vbll.apis.prediction.run import PredictionRun
from mmseg_vbll.datasets.mask_naming import MaskNaming
from mmseg_vbll.datasets.provenance import META_KEY
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.mask_format import stored_mask_spec
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.reading import read_config
from mmseg_vbll.io.atomic import lock_folder
from mmseg_vbll.io.listing import FOLDERS, read_run
from mmseg_vbll.labels import export_at
from mmseg_vbll.labels.problems import format_list
from mmseg_vbll.models.scorers.familiarity import held_out_of
from mmseg_vbll.runs.continuing import claim
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.names import output_names
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.spec import OUTPUTS, RunSpec

# The last release that changed the results. Runs of that release or a later one can be continued.
_RESULTS_VERSION = "0.1.0"


@dataclass(frozen=True)
class PredictResult:
    """What `predict` did.

    Attributes:
        out_dir: where it wrote.
        images: how many are done.
        reused: how many of those an earlier run had done.
        failed: why each of the others was left out, by its path.
        skipped: how many files are not images.
        metrics: with labels, what metrics.json holds.
        accepted: with a rule, how many images it accepts.
        promise: with a rule, what it guarantees. None if the images as a whole are unfamiliar.
        warnings: what to know of the results, such as that the images are unlike the training data.
        rank: which of a split run's processes this is. They all get the whole run's result.
    """

    out_dir: Path
    images: int
    reused: int
    failed: dict[str, str]
    skipped: int
    metrics: dict[str, float | None] | None
    accepted: int | None = None
    promise: str | None = None
    warnings: tuple[str, ...] = ()
    rank: int = 0


def _check_outside_outputs(paths: Sequence[Path], out_dir: Path) -> None:
    # `Path.resolve` would raise for a link to itself.
    written = [os.path.realpath(out_dir / name) for name in FOLDERS]
    for path in paths:
        if any(map(Path(os.path.realpath(path)).is_relative_to, written)):
            raise DataError(f"{path} lies where the outputs would go. Choose another output folder.")


def predict(
    config: str | Path,
    checkpoint: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out_dir: str | Path,
    *,
    labels: str | Path | None = None,
    unknown: Sequence[object] = (),
    void: Sequence[object] = (),
    outputs: Collection[str] = tuple(OUTPUTS),
    maps: Collection[str] = (),
    probs: bool = False,
    mask_values: bool = False,
    scale: float | None = None,
    native_size: bool = False,
    whole_image: bool = False,
    value_range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    picture_bands: Sequence[int] | None = None,
    no_data: float | None = None,
    bfloat16: bool = False,
    compiled: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    rule: str | Path | None = None,
    distributed: bool = False,
) -> PredictResult:
    """Predict on images, or continue the same run in `out_dir`. An unusable image is reported and skipped.

    Args:
        config: the model's config.
        checkpoint: its weights.
        inputs: files, and folders to search at any depth.
        out_dir: where to write.
        labels: a folder of masks, or a labelling tool's export, to score and draw the errors.
        unknown: the mask values, or the export's classes, that mark objects of none of the model's classes.
        void: those that are left out of the scores.
        outputs: which of 'labels', 'maps', 'panels' and 'review' to write. The scores are always written.
        maps: optional maps to add, such as 'max_logit'.
        probs: also store the K×H×W probabilities.
        mask_values: save labels as the values that the dataset's masks use, and not as class indices.
        scale: resize each side by this before the network. By default a georeferenced image is resampled to the
            training images' pixel size, and any other is refused if it is far larger or smaller than they were.
        native_size: skip the test pipeline's resizing, and slide windows over each image.
        whole_image: keep an image whole even if it is far larger than the training size.
        value_range: black and white in images of more than 8 bits, in place of the config's.
        bands: the images' bands that stand for the model's, counted from 1.
        picture_bands: the three bands that panels and the page show.
        no_data: the value that marks missing pixels, in place of each file's own.
        bfloat16: run the network in bfloat16.
        compiled: use `torch.compile`.
        device: by default a GPU, if there is one.
        overwrite: remove an earlier run in `out_dir`, and start again.
        rule: the `rule.json` that `decide` wrote for this model, to accept each image or send it to review.
        distributed: under `torchrun`, split the images among its processes, which must all make this call.
    """
    out_dir, masks = Path(out_dir), None if labels is None else Path(labels)
    if masks is not None and not masks.exists():
        raise DataError(f"{masks} is not a folder or a file. Give --labels the masks' folder, or an export.")
    if masks is None and (unknown or void):
        raise ConfigError("--unknown and --void say how labels are read. Add --labels, or leave them out.")
    saved_rule = None if rule is None else Rule.read(Path(rule))
    cfg = read_config(config)
    naming = MaskNaming.of(cfg)
    # An export's folder holds its images too.
    is_export = functools.cache(export_at)

    def is_mask(file: Path, root: Path) -> bool:
        between = (folder for folder in file.parents if root in folder.parents)
        in_labels = masks is not None and any(map(masks.samefile, between)) and not is_export(masks)
        return in_labels or naming.is_mask(file, root)

    found = find_inputs([inputs] if isinstance(inputs, str | Path) else inputs, is_mask)
    _check_outside_outputs([*found.images, *filter(None, [masks])], out_dir)
    options: dict[str, Any] = dict(native_size=native_size, bfloat16=bfloat16, compiled=compiled, maps=maps)
    options |= dict(whole_image=whole_image, scale=scale)
    options |= dict(
        bands=bands and list(bands), picture_bands=picture_bands and list(picture_bands), no_data=no_data
    )
    if distributed := distributed and is_one_of_several():
        use_own_gpu()
    model = LoadedModel.load(cfg, checkpoint, device, value_range=value_range, **options)
    data = model.data
    if (probs or masks or mask_values) and not data.classes:
        raise ConfigError(f"{config} predicts depth, not classes. Leave out --probs, --labels and --mask-values.")
    if resampled := model.scaling.check(found.images):
        print(f"Resampling to the training images' pixel size: {format_list(resampled)}.", file=sys.stderr)
    if rule and saved_rule and not model.has_id(saved_rule.model, read_run(Path(rule).parent)):
        raise DataError(
            f"{rule} was learned for another model or other settings, with {saved_rule.checkpoint}. Use those, "
            "or audit this model with `pick` and `decide`."
        )
    if model.is_plain:
        print(f"{config} is a plain model. `mmseg-vbll fit` adds the Bayesian maps.", file=sys.stderr)

    settings: dict[str, Any] = dict(
        command="predict", config=str(config), checkpoint=str(checkpoint), labels=labels and str(labels)
    )
    settings |= options | dict(
        maps=model.added_maps, value_range=data.image_format.value_range, mask_values=mask_values
    )
    values = model.masks.class_values(len(data.classes)) if mask_values else None
    hashed = [_RESULTS_VERSION, sorted(outputs), probs, masks and model.masks.fingerprint()]
    fingerprint = model.fingerprint(*hashed, *(values or ()))
    zero = model.meta.get(META_KEY, {}).get("labels", {}).get("0")
    # The page's marks and an audit go by the id, so a run keeps the one that it has.
    earlier = read_run(out_dir)
    is_same = "model" in earlier and model.has_id(earlier["model"], earlier)
    model_id = earlier["model"] if is_same else model.prediction_id()
    spec = RunSpec.of(
        data.meta,
        zero,
        outputs=outputs,
        probs=probs,
        label_values=values,
        settings=settings,
        model=model_id,
        fingerprint=fingerprint,
        image_format=data.image_format,
        masks=stored_mask_spec(cfg, data.meta, model.meta),
        held_out=held_out_of(model.model),
    )
    folder = RunFolder(out_dir, spec)
    if saved_rule:
        saved_rule.check_background(spec.classes, spec.background)
    names = output_names(found.images, found.folders)
    given = None if masks is None else GivenLabels(masks, names, model, unknown, void)

    with ExitStack() as on_exit:
        processes = on_exit.enter_context(join_processes(out_dir)) if distributed else Processes()
        if len({*processes.gather((fingerprint, *map(str, names)))}) > 1:
            raise ConfigError("The processes have different inputs, weights or settings. Give all the same.")
        run, pending = PredictionRun(model, folder, given, processes), {}
        if processes.is_main:
            if given:
                given.check_usable()
            on_exit.enter_context(lock_folder(out_dir))
            on_exit.callback(folder.edits.report)
            pending = run.select_pending(claim(folder, names, overwrite))
        reused = len(run.records)
        run.predict_all(pending)
        metrics, outcome = run.finish(saved_rule)
        result = PredictResult(out_dir, len(run.records), reused, run.failed, found.skipped, metrics)
        warnings = (outcome.warning,) if outcome.warning else ()
        result = replace(result, accepted=outcome.accepted, promise=outcome.promise, warnings=warnings)
        result = processes.from_main(result)
    return replace(result, rank=processes.rank)
