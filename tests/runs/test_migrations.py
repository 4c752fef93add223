"""Runs, audits and rules in the forms that earlier releases stored. tests/release has their real files."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from run_helpers import CLASSES, made_up_run

from mmseg_vbll import apis
from mmseg_vbll.errors import DataError
from mmseg_vbll.runs import migrations
from mmseg_vbll.runs.audit import Picks
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.image_files import ImageRecord
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.score_table import ScoreTable

RECORD = ImageRecord("a", "a.png", [4, 4], {}, [], {})


@pytest.fixture
def run(tmp_path):
    made_up_run(tmp_path, list("abc"), classes=["polyp", "tissue"])
    return tmp_path / "run"


def rewrite(path, without=(), **entries):
    content = json.loads(path.read_text()) | entries
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


@pytest.mark.parametrize(("zero", "column"), [(0, "expected_dice"), (1, "expected_dice_polyp")])
def test_a_run_without_a_background_takes_the_class_of_the_mask_value_0(zero, column, run):
    masks = dict(format=dict(encoding=dict(labels=[[0, zero], [255, 1 - zero]])))
    rewrite(run / "run.json", ["background", "background_is_stated", "checksums", "image_format"], masks=masks)
    for _ in range(2):
        opened = RunFolder.open(run)
        assert (opened.spec.background, opened.rescored) == (zero, zero == 1)
        assert np.array_equal(opened.expected_dice(), opened.table.numbers(column))
        opened.save()


def test_a_run_without_records_json_is_scored_from_its_images_records(run):
    expected = RunFolder.open(run).table
    (run / "records.json").unlink()
    assert RunFolder.open(run).table == expected
    (run / "records/a.npz").unlink()
    with pytest.raises(DataError, match="has lost some of its records"):
        RunFolder.open(run).expected_dice()


def test_a_run_without_expected_dice_cannot_be_decided(tmp_path):
    with pytest.raises(DataError, match="lacks the expected Dice"):
        migrations.expected_dice(tmp_path, ScoreTable(dict(name=["a"], expected_error=[0.1])), None)


def test_a_relative_source_is_found_above_the_run(run):
    rewrite(run / "run.json", sources=dict(a="images/a.png"))
    assert RunFolder.open(run).source("a") == run.resolve().parent / "images/a.png"


def test_a_map_that_some_records_lack_is_not_scored():
    records = [replace(RECORD, scores=dict(mean_total=1) | more) for more in ({}, dict(mean_novelty=1))]
    state = dict.fromkeys([("", "brier"), ("total", "wrong"), ("novelty", "wrong")], np.ones(1))
    assert list(migrations.without_partial_maps(state, records)) == [("", "brier"), ("total", "wrong")]


def test_only_unusual_tiffs_of_version_1_are_predicted_again(tmp_path):
    usual, big_endian = tmp_path / "a.tif", tmp_path / "b.tif"
    for path, order in ((usual, "<"), (big_endian, ">")):
        tifffile.imwrite(path, np.ones((4, 4), np.uint16), byteorder=order)
    assert migrations.was_misread(RECORD, big_endian, None) and migrations.was_misread(RECORD, usual, big_endian)
    assert not migrations.was_misread(RECORD, usual, usual)
    assert not migrations.was_misread(replace(RECORD, version=2), big_endian, None)


def test_an_audit_of_version_1_holds_for_any_scores_and_may_have_drafts(run):
    names = apis.pick(run, 2, "audit").names
    (draw,) = json.loads((run / "audit.json").read_text())["draws"]
    del draw["results"]
    rewrite(run / "audit.json", ["drafts"], format_version=1, draws=[draw], training=["x"])
    picks = Picks.read(run)
    assert picks.drafts == {name: [] for name in [*names, "x"]}
    assert picks.drawn_from(ScoreTable(dict(name=list("abc")))) == picks.draws != []


def test_a_rule_of_version_1_left_out_the_background_that_the_names_suggest(tmp_path):
    (path := tmp_path / "rule.json").write_text(Rule("m", "a.pth", 0.5, 0.1, 50, 0.8, 1, ("a",)).as_json())
    rewrite(path, ["background", "scored"], format_version=1, warnings=[])
    Rule.read(path).check_background(CLASSES, 0)
    with pytest.raises(DataError, match="scored other classes"):
        Rule.read(path).check_background(CLASSES, 1)
