"""What the last release's manual shows still holds. interface.py explains the snapshot."""

import json

import interface
import pytest
from helpers import REPO
from mmseg.registry import MODELS

RELEASED = json.loads(interface.SNAPSHOT.read_text(encoding="utf-8"))


@pytest.mark.parametrize("section", ["python_names", "results", "commands"])
def test_names_arguments_and_defaults(section):
    assert interface.breaking_changes(RELEASED[section], getattr(interface, section)()) == []


def test_configs_and_tools_exist():
    assert [name for name in RELEASED["files"] if not (REPO / name).is_file()] == []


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
