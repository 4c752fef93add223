"""Keep the import paths of the first release working, for users' code and for pickles.

`install` adds a finder to `sys.meta_path`. It answers only for this package's modules that the tables below name,
and for their parent packages. Each of those gets a `__getattr__` that looks a missing name up where it is now.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PREFIX = "mmseg_vbll."

#: A released module, and the modules that now hold its names, separated by spaces. It may still exist itself.
MOVED = {
    "apis.bayesian_config": "apis.fitting.bayesian_config",
    "apis.borrowed_data": "apis.conversion.borrowed_data",
    "apis.given_labels": "apis.prediction.given_labels",
    "apis.hub_segformer": "apis.conversion.hub_segformer",
    "apis.inputs": "apis.prediction.inputs",
    "apis.loading": "loading.reading loading.model",
    "apis.mask_naming": "apis.prediction.mask_naming",
    "apis.model_folder": "loading.model_folder",
    "apis.onnx_check": "apis.exporting.onnx_check",
    "apis.onnx_graph": "apis.exporting.onnx_graph",
    "apis.predictor": "loading.model",
    "apis.scenes": "apis.demonstration.scenes",
    "apis.segformer_translation": "apis.conversion.translation",
    "apis.starter": "apis.initialisation",
    "apis.starter.backbones": "apis.initialisation.backbones",
    "apis.starter.classes": "apis.initialisation.classes",
    "apis.starter.layout": "apis.initialisation.layout",
    "apis.starter.plan": "apis.initialisation.plan",
    "apis.starter.schedule": "apis.initialisation.schedule",
    "apis.starter.source": "apis.initialisation.source",
    "compat.checkpoints": "",
    "compat.resuming": "engine.resuming",
    "compat.runner": "compat.cpu_distributed",
    "compat.safe_training": "",
    "datasets.decoding": "files.decoding",
    "datasets.earlier_runs": "files.run_folders",
    "datasets.images": "files.images files.image_format",
    "datasets.listing": "files.listing",
    "datasets.masks": "files.masks",
    "datasets.palettes": "files.palettes",
    "datasets.run_check": "datasets.validation",
    "engine.image_result": "outputs.image_result models.samples",
    "engine.labelled_images": "apis.fitting.labelled_images datasets.settings",
    "engine.last_layer_fit": "apis.fitting.last_layer",
    "engine.output_folder": "outputs.folder",
    "engine.output_names": "outputs.names",
    "engine.pixel_sample": "apis.fitting.pixel_sample",
    "engine.run_files": "outputs.run_files",
    "engine.score_table": "outputs.score_table",
    "engine.size_search": "apis.fitting.size_search",
    "engine.whole_files": "files.atomic",
    "functional.predictive": "functional.expected_softmax",
    "models.bayesian_head": "models.heads.bayesian",
    "models.checked_model": "models.segmentors.base",
    "models.checkpoint_fit": "models.segmentors.checkpoint_checks",
    "models.depth_estimator": "models.segmentors.depth",
    "models.depth_head": "models.heads.depth",
    "models.fast_mit": "models.backbones.fast_mit",
    "models.graph_stages": "apis.exporting.graph_stages",
    "models.losses": "models.heads.losses",
    "models.novelty_update": "models.feature_sampling",
    "models.posterior_head": "models.heads.base",
    "models.resampling": "models.tiling.resampling",
    "models.segformer_heads": "models.heads.segformer",
    "models.segmentor": "models.segmentors.encoder_decoder",
    "models.training_setup": "",
    "models.tta": "models.segmentors.tta",
    "models.windows": "models.tiling.windows",
    "models.wrapper_head": "models.heads.wrapper",
}
#: A released "module:name" whose name has changed, and what it is now.
RENAMED = {
    "apis.starter.layout:oddities": "apis.initialisation.layout:layout_warnings",
    "cli.options:add_value_range": "cli.options:add_image_options",
    "compat.checkpoints:KEPT": "engine.checkpoint_hook:CHECKPOINTS_KEPT",
    "datasets.checks:judge": "datasets.checks:build_split_report",
    "datasets.folder:lot_of": "datasets.folder:hash_to_unit_interval",
    "datasets.provenance:reading_of": "datasets.provenance:data_record",
    "engine.whole_files:create_whole": "files.atomic:atomic_write",
    "evaluation.image_scores:class_doubts": "evaluation.image_scores:class_uncertainties",
    "evaluation.label_mistakes:disputes": "evaluation.label_mistakes:disagreements",
    "functional.numerics:winner": "functional.numerics:fast_argmax",
    "models.resampling:Sums": "models.tiling.resampling:SparseMatrix",
}
_FORWARDING = {
    _PREFIX + name
    for module in (*MOVED, *(path.partition(":")[0] for path in RENAMED))
    for name in (module, module.partition(".")[0])
}


def _find_name(module: ModuleType, name: str) -> Any:
    old = module.__name__.removeprefix(_PREFIX)
    if new := RENAMED.get(f"{old}:{name}"):
        return pkgutil.resolve_name(_PREFIX + new)
    if f"{old}.{name}" in MOVED:
        return importlib.import_module(f"{module.__name__}.{name}")
    # `vars`, since `getattr` could go round in a circle between two modules that exchanged names.
    homes = (vars(importlib.import_module(_PREFIX + home)) for home in MOVED.get(old, "").split())
    if name == "__all__" and not hasattr(module, "__file__"):
        renamed = [path.partition(":")[2] for path in RENAMED if path.startswith(f"{old}:")]
        return [*renamed, *(own for home in homes for own in home if not own.startswith("_"))]
    for home in () if name.startswith("__") else homes:
        if name in home:
            return home[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def _forward_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_find_name, module)


class _ForwardingLoader(SourceFileLoader):
    """Loads a module as usual if it still has a file, and otherwise as an empty one."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        _forward_names(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _FORWARDING:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            is_package = any(other.startswith(f"{name}.") for other in _FORWARDING)
            return ModuleSpec(name, _ForwardingLoader(name, ""), is_package=is_package)
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _ForwardingLoader(name, spec.origin)
        return spec


def install() -> None:
    """Call this once the package is imported."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in _FORWARDING & sys.modules.keys():
        _forward_names(sys.modules[name])
