"""The public interface of the first release still holds. interface.py explains the snapshot."""

import importlib
import json
import pickle

import interface
import pytest
from mmseg.registry import MODELS

from mmseg_vbll.compat.released_imports import MOVED, RENAMED

RELEASED = json.loads(interface.SNAPSHOT.read_text(encoding="utf-8"))
#: Internals that the manual never named, and that were removed outright.
REMOVED = {
    "apis.predictor": "Predictor",
    "compat.checkpoints": "save_checkpoints_whole",
    "compat.resuming": "QuickResume",
    "compat.runner": "calling_runner give_parameters_own_groups start_cpu_processes",
    "compat.safe_training": "FiniteLoss guard_training",
    "datasets.checks": "check_split",
    "datasets.images": "picture_of",
    "datasets.run_check": "DataCheck",
    "datasets.stock": "check_stock",
    "engine.output_folder": "limits_of",
    "evaluation.plots": "plots_of",
    "models.novelty_update": "NoveltyUpdate",
    "models.samples": "MAP_FIELDS DEPTH_FIELDS to_fields read_prediction",
    "models.training_setup": "count_images TrainingSetup",
    "visualization.review_files": "fitted_picture",
}
#: The same for members of public classes.
REMOVED_MEMBERS = (".coarse_maps",)


def test_python_names_and_signatures():
    released = {
        path: value for path, value in RELEASED["python_names"].items() if not path.endswith(REMOVED_MEMBERS)
    }
    assert not interface.breaking_changes(released, interface.current_signatures(released))
    for module, name in (path.split(":") for path in released):
        if module.count(".") < 2:
            assert name.split(".")[0] in interface.exported_names(importlib.import_module(module))


def test_errors_keep_their_base_classes():
    current = interface.error_bases()
    assert all({*bases} <= {*current[name]} for name, bases in RELEASED["error_bases"].items())


def test_registry_names_and_config_keys():
    assert not interface.breaking_changes(RELEASED["registered_classes"], interface.registered_classes())


@pytest.mark.parametrize(
    ("head", "priors"),
    [
        ("VBLLSegformerHead", ("prior_scale", "wishart_scale", "dof")),
        ("TVBLLSegformerHead", ("prior_scale", "wishart_scale", "dof")),
        ("HetVBLLSegformerHead", ("prior_scale", "noise_prior_scale")),
    ],
)
def test_heads_take_the_priors_which_no_signature_shows(head, priors):
    def regulariser(**prior):
        built = MODELS.build(dict(type=head, in_channels=[4], in_index=[0], channels=4, num_classes=3, **prior))
        mean = built.posterior.weights.covariance.log_std.new_ones(3, 5)
        return built.posterior.weights.kl(mean) + built.posterior.noise.kl()

    assert all(regulariser(**{name: 3.0}) != regulariser() for name in priors)


def test_commands_flags_and_defaults():
    assert not interface.breaking_changes(RELEASED["commands"], interface.commands())


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, None),
        (lambda a=0, b=1, c=2: 0, None),
        (lambda b=1, a=0, *, c=2: 0, "by position"),
        (lambda a, *, b=1, c=2: 0, "by position"),
        (lambda a, b=1: 0, "has lost c"),
        (lambda a, b=1, *, c=3: 0, "had c=2, and now has c=3"),
        (lambda a, b, *, c=2: 0, "had b=1"),
        (lambda a, b=1, *, c=2, d: 0, "now needs d"),
        (None, "is gone"),
    ],
)
def test_the_comparison_finds_each_kind_of_break(now, problem):
    released = dict(f=interface.signature(lambda a, b=1, *, c=2: 0))
    found = interface.breaking_changes(released, dict(f=interface.signature(now)) if now else {})
    assert [problem in text for text in found] == ([True] if problem else [])


def test_every_released_module_imports_and_gives_its_names():
    defined, problems = interface.top_level_names(), []
    for module, names in RELEASED["top_level_names"].items():
        short = module.removeprefix("mmseg_vbll.")
        exists = importlib.util.find_spec(module) is not None
        problems += [] if exists else [f"{short} does not import: add it to MOVED"]
        for name in names:
            found = exists and hasattr(importlib.import_module(module), name)
            homes = [home.removeprefix("mmseg_vbll.") for home, own in defined.items() if name in own]
            if found == (name in REMOVED.get(short, "").split()):
                advice = (
                    f"add {' or '.join(homes)} to its MOVED entry" if homes else "add it to RENAMED or REMOVED"
                )
                problems.append(f"{short}:{name}: {'take it out of REMOVED' if found else advice}")
    assert not problems, "\n".join(problems)


def test_the_tables_hold_only_released_names():
    names = {module.removeprefix("mmseg_vbll."): own for module, own in RELEASED["top_level_names"].items()}
    assert MOVED.keys() <= names.keys()
    assert all(name in names[module] for module, name in (path.split(":") for path in RENAMED))


def test_an_old_path_gives_the_same_object_to_imports_attributes_and_pickles():
    from mmseg_vbll.engine.whole_files import create_whole

    import mmseg_vbll
    from mmseg_vbll.files.atomic import atomic_write
    from mmseg_vbll.models import VBLLWrapperHead

    assert create_whole is atomic_write
    assert mmseg_vbll.models.losses.JensenBoundLoss is mmseg_vbll.models.JensenBoundLoss
    assert pickle.loads(b"cmmseg_vbll.models.wrapper_head\nVBLLWrapperHead\n.") is VBLLWrapperHead
    starred = {}
    exec("from mmseg_vbll.engine.whole_files import *", starred)
    assert starred["create_whole"] is atomic_write and "write_text" in starred
    with pytest.raises(ImportError):
        from mmseg_vbll.engine.whole_files import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import mmseg_vbll.engine.nothing
