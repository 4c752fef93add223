"""Models, runs, audits, rules and drafts that the second release wrote still open."""

import json
import shutil

import numpy as np
import pytest
import stored_decisions
from helpers import table_of
from PIL import Image
from releases import SECOND, stored_by
from sklearn.metrics import f1_score
from stored_decisions import images, model, predict
from stored_training import assert_resumes_as_the_release_does

from mmseg_vbll import apis
from mmseg_vbll.errors import DataError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stored(request):
    return stored_by(SECOND, stored_decisions, request.config.cache)


def test_a_training_resumes(stored, tmp_path):
    assert_resumes_as_the_release_does(stored, tmp_path)


def copied_run(stored, name, tmp_path):
    return shutil.copytree(stored / name / "run", tmp_path / "run")


@pytest.mark.parametrize("name", stored_decisions.MODELS)
def test_a_model_predicts_what_it_did_and_its_configs_read_their_data(stored, name):
    found = apis.Inferencer(*model(stored, name))(min(images(stored, name).iterdir()))
    with np.load(stored / name / "maps.npz") as released:
        assert "unknown" in released
        for key in released:
            np.testing.assert_allclose(found[key], released[key], atol=1e-4, rtol=1e-4)
    assert apis.check(stored / f"{name}.py").problems == apis.check(model(stored, name)[0]).problems == []


@pytest.mark.parametrize("name", ["usual", "scenes"])
def test_predict_continues_a_run(stored, name, tmp_path):
    result = predict(stored, name, copied_run(stored, name, tmp_path))
    assert result.reused == result.images == len(table_of(stored / name / "run"))


def test_an_audit_decides_as_it_did_and_its_rule_applies(stored, tmp_path):
    run, rule = copied_run(stored, "usual", tmp_path), stored / "usual/run/rule.json"
    (run / "scores.csv").unlink()
    result = apis.decide(run, stored / "truth", 0.7, 0.5)
    assert [result.audited, result.accept, result.bad] == json.loads((stored / "usual/decided.json").read_text())
    assert result.accept and result.rule.threshold == json.loads(rule.read_text())["threshold"]
    for name, row in table_of(stored / "usual/run").items():
        assert row.items() <= table_of(run)[name].items()
    assert predict(stored, "usual", run, rule=rule).promise is not None


def test_its_drafts_are_read_and_need_confirming(stored, tmp_path):
    run, drafts = copied_run(stored, "usual", tmp_path), stored / "usual/drafts"
    with pytest.raises(DataError, match="have not been corrected"):
        apis.decide(run, drafts, 0.99)
    confirmed = apis.decide(run, drafts, 0.99, confirm=True)
    assert (len(confirmed.audited), confirmed.bad) == (12, [])


def test_a_run_whose_background_is_second_is_scored_on_its_objects_and_its_rule_is_refused(stored, tmp_path):
    run = copied_run(stored, "flipped", tmp_path)
    result = apis.decide(run, stored / "truth", 0.7, 0.5)
    name = result.audited[0]
    truth, labels = (np.asarray(Image.open(f / f"{name}.png")) for f in (stored / "truth", run / "labels"))
    assert (result.scored, result.rule) == (("polyp",), None)
    assert float(table_of(run)[name]["dice"]) == pytest.approx(
        f1_score(truth.ravel() > 0, labels.ravel() == 0), abs=1e-5
    )
    with pytest.raises(DataError, match="scored other classes"):
        predict(stored, "flipped", tmp_path / "new", rule=stored / "flipped/run/rule.json")
    assert predict(stored, "flipped", run).reused == 0
    assert all(row["expected_dice"] == row["expected_dice_polyp"] for row in table_of(run).values())
