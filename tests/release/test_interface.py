"""The public interface of the first release still holds. interface.py explains the snapshot."""

import importlib
import json

import interface
import pytest
from mmseg.registry import MODELS

RELEASED = json.loads(interface.SNAPSHOT.read_text(encoding="utf-8"))
#: Members that the manual never named.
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
