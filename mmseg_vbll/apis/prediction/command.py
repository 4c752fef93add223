"""Labels, uncertainty maps and the review page for any images."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.apis.prediction.describing import check_rule, describe_run
from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.inputs import check_outside_outputs, find_inputs, mask_test
from mmseg_vbll.apis.prediction.processes import Processes, is_one_of_several, join_processes, use_own_gpu
from mmseg_vbll.apis.prediction.run import PredictionRun
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.inference.loading import read_config
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.model_folder import written_by
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.io.atomic import lock_folder
from mmseg_vbll.log import logger
from mmseg_vbll.runs.continuing import claim
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.names import output_names
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.spec import OUTPUTS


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
        objects: with `objects`, how many each class has, by its name.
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
    objects: dict[str, int] = field(default_factory=dict)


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
    probs: bool = False,
    mask_values: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    rule: str | Path | None = None,
    distributed: bool = False,
    **options: Any,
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
        probs: also store the K×H×W probabilities.
        mask_values: save labels as the values that the dataset's masks use, and not as class indices.
        device: by default a GPU, if there is one.
        overwrite: remove an earlier run in `out_dir`, and start again.
        rule: the `rule.json` that `decide` wrote for this model, to accept each image or send it to review.
        distributed: under `torchrun`, split the images among its processes, which must all make this call.
        **options: those of PredictOptions, such as `scale`, `maps` and `objects`.
    """
    out_dir, masks = Path(out_dir), None if labels is None else Path(labels)
    if masks is not None and not masks.exists():
        raise DataError(f"{masks} is not a folder or a file. Give --labels the masks' folder, or an export.")
    if masks is None and (unknown or void):
        raise ConfigError("--unknown and --void say how labels are read. Add --labels, or leave them out.")
    model_options, saved_rule = PredictOptions(**options), None if rule is None else Rule.read(Path(rule))
    cfg = read_config(config)
    found = find_inputs([inputs] if isinstance(inputs, str | Path) else inputs, mask_test(cfg, masks))
    check_outside_outputs([*found.images, *filter(None, [masks])], out_dir)
    if distributed := distributed and is_one_of_several():
        use_own_gpu()

    model = LoadedModel.load(cfg, checkpoint, device, model_options)
    if (probs or masks or mask_values) and not model.classes:
        raise ConfigError(f"{config} predicts depth, not classes. Leave out --probs, --labels and --mask-values.")
    if resampled := model.scaling.check(found.images):
        logger.info(f"Resampling to the training images' pixel size: {format_list(resampled)}.")
    settings = dict(
        config=str(config), checkpoint=str(checkpoint), labels=masks and str(labels), mask_values=mask_values
    )
    folder = RunFolder(out_dir, describe_run(model, out_dir, settings, outputs=outputs, probs=probs))
    if rule and saved_rule:
        check_rule(saved_rule, Path(rule), model, folder.spec)
    if model.is_plain:
        logger.info(f"{config} is a plain model. `mmseg-vbll fit` adds the Bayesian maps.")
    elif not (model.model.has_width or model.model.raw_posterior):
        fix = (
            "`mmseg-vbll fit` with validation images sets it"
            if model.classes
            else "Training with validation images sets it"
        )
        if written_by(Path(config)) == "teach":
            fix = "`mmseg-vbll fit --add` with whole masks sets it"
        logger.info(f"{checkpoint} has no posterior width, so its epistemic map is not to scale. {fix}.")
    if spec := model.objects:
        for label, name in spec.names.items():
            logger.info(f"Objects of {name}: {spec.cleaning(label)}")
    names = output_names(found.images, found.folders)
    given = None if masks is None else GivenLabels(masks, names, model, unknown, void)

    with ExitStack() as on_exit:
        processes = on_exit.enter_context(join_processes(out_dir)) if distributed else Processes()
        if len({*processes.gather((folder.spec.fingerprint, *map(str, names)))}) > 1:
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
        result = PredictResult(
            out_dir,
            len(run.records),
            reused,
            run.failed,
            found.skipped,
            metrics,
            accepted=outcome.accepted,
            promise=outcome.promise,
            warnings=(outcome.warning,) if outcome.warning else (),
            objects=outcome.objects,
        )
        return replace(processes.from_main(result), rank=processes.rank)
