"""`pick` and `decide`, on made-up runs and then with a model."""

import csv
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import save_image, table_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio import CRS, Affine
from run_helpers import SIZE, made_up_run
from sklearn.metrics import f1_score

from mmseg_vbll import apis, decisions
from mmseg_vbll.apis.picking import PURPOSES
from mmseg_vbll.cli import main, pick
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import DRAFT_FORMATS
from mmseg_vbll.io.geotiff import Grid

NAMES = ["=1+1", "007", "café", "day 1/a,b", *(f"frame_{index:03}" for index in range(116))]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("made_up")
    truth, predicted = made_up_run(root, NAMES)
    dice = {name: f1_score(truth[name].ravel(), predicted[name].ravel()) for name in NAMES}
    return SimpleNamespace(root=root, truth=truth, predicted=predicted, dice=dice)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original.root / "run", tmp_path / "run")


def masks_of(original, names, folder):
    for name in names:
        save_image(original.truth[name], folder / f"{name}.png")
    return folder


def marks_of(original, names, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = ([name, "bad" if original.dice[name] < 0.5 else "good"] for name in names)
        csv.writer(file).writerows([["name", "mark"], *rows])
    return path


def rows_of(path, **options):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))


def test_an_audit_decides_every_other_image(original, run, tmp_path):
    drawn = apis.pick(run, 50, "audit").names
    result = apis.decide(run, masks_of(original, drawn, tmp_path / "masks"), 0.5, 0.1)

    rows = {name.removeprefix("'"): row for name, row in table_of(run).items()}
    others = sorted(set(NAMES) - set(drawn))
    scores = ([float(rows[name]["expected_dice"]) for name in some] for some in (drawn, others))
    accepted = decisions.accept(next(scores), [original.dice[name] < 0.5 for name in drawn], next(scores), 0.1)
    assert result.accept == list(np.array(others)[accepted]) and 0.5 < accepted.mean() < 1
    assert (result.audited, result.warnings, result.more_labels) == (sorted(drawn), (), 0)
    for kind in ("accept", "review", "audited"):
        assert sorted(name for name, row in rows.items() if row["decision"] == kind) == getattr(result, kind)
    assert {name: float(row["dice"]) for name, row in rows.items() if row["dice"]} == pytest.approx(
        {name: original.dice[name] for name in drawn}, abs=1e-5
    )
    assert "at most 10% of the accepted images have a Dice below 0.5 on disc" in result.promise
    verdicts = {name: row["verdict"] for name, row in rows.items() if row["verdict"]}
    assert verdicts == {name: "bad" if original.dice[name] < 0.5 else "good" for name in drawn}
    disc = rows_of(run / "areas.csv")[1]
    assert list(disc) == ["class", "predicted_share", "share", "low", "high"]
    assert float(disc["share"]) == pytest.approx(np.mean(list(original.truth.values())), abs=1e-4)
    assert float(disc["low"]) < float(disc["share"]) < float(disc["high"])
    assert not (run / "your_edits").exists()


def test_the_command_line_offers_every_purpose_and_format():
    assert (pick._PURPOSES, pick._FORMATS) == (PURPOSES, DRAFT_FORMATS)


def test_marks_decide_as_masks_do_and_replace_the_earlier_result(original, run, tmp_path):
    drawn = apis.pick(run, 50, "audit").names
    by_masks = apis.decide(run, masks_of(original, drawn, tmp_path / "masks"), 0.5)
    by_marks = apis.decide(run, marks_of(original, drawn, tmp_path / "marks.csv"))
    assert by_marks.accept == by_masks.accept and "would be marked bad" in by_marks.promise
    assert {row["dice"] for row in table_of(run).values()} == {""} == {rows_of(run / "areas.csv")[1]["share"]}
    assert len(apis.decide(run, tmp_path / "marks.csv", risk=0.3).accept) > len(by_marks.accept)


@pytest.mark.parametrize("format", DRAFT_FORMATS)
def test_drafts_that_nobody_corrected_are_refused(format, run, tmp_path):
    apis.pick(run, 4, "audit", tmp_path / "drafts", format=format)
    with pytest.raises(DataError, match="drafts have not been corrected"):
        apis.decide(run, tmp_path / "drafts", 0.5)


def correct(original, names, drafts):
    for name in names:
        with Image.open(path := drafts / "masks" / f"{name}.png") as draft:
            corrected = Image.fromarray(original.truth[name])
            corrected.putpalette(draft.getpalette())
        corrected.save(path)


def test_an_untouched_draft_counts_as_bad_until_it_is_confirmed(original, run, tmp_path, capsys):
    drawn, command = apis.pick(run, 30, "audit", drafts := tmp_path / "drafts").names, ["decide", str(run)]
    correct(original, drawn[:1], drafts)
    result = apis.decide(run, drafts, 0.5)
    assert (result.accept, result.unconfirmed) == ([], sorted(drawn[1:]))
    assert np.isnan(result.shares["disc"][1:]).all() and result.rule.threshold is None

    correct(original, drawn[:27], drafts)
    bad, untouched = {name for name in drawn[:27] if original.dice[name] < 0.5}, drawn[27:]
    assert {*apis.decide(run, drafts, 0.5).bad} == bad | {*untouched}
    assert {*apis.decide(run, drafts, 0.5, confirm=untouched[:1]).bad} == bad | {*untouched[1:]}
    (marks := tmp_path / "audit.csv").write_text("name,mark\n" + "".join(f"{name},good\n" for name in untouched))
    marked = apis.decide(run, [drafts, marks], 0.5)
    assert {*marked.bad} == bad and np.isnan(marked.shares["disc"][1:]).all()
    assert main([*command, "--labels", str(drafts), "--min-dice", "0.5", "--confirm"]) == 0
    assert f"of which {len(bad)} are bad." in capsys.readouterr().out and rows_of(run / "areas.csv")[1]["low"]
    with pytest.raises(ConfigError, match="--confirm names nobody"):
        apis.decide(run, drafts, 0.5, confirm=["nobody"])


def test_a_corrected_draft_outweighs_its_untouched_copy(original, run, tmp_path):
    correct(original, first := apis.pick(run, 2, "audit", tmp_path / "a").names, tmp_path / "a")
    correct(original, apis.pick(run, 3, "audit", tmp_path / "b").names[len(first) :], tmp_path / "b")
    for folders in ("ab", "ba"):
        assert apis.decide(run, [tmp_path / name for name in folders], 0.5).missing == []


def test_a_draft_that_a_tool_has_only_retraced_is_untouched(run, tmp_path):
    apis.pick(run, 3, "audit", tmp_path / "drafts", format="cvat")
    for path in (tmp_path / "drafts/SegmentationClass").rglob("*.png"):
        mask = np.array(Image.open(path))
        mask[4, mask[4].any(1).argmax()] = 0
        save_image(mask, path)
    with pytest.raises(DataError, match="drafts have not been corrected"):
        apis.decide(run, tmp_path / "drafts", 0.5)


def test_a_missing_label_never_accepts_more_or_narrows_an_interval(original, run, tmp_path):
    drawn = apis.pick(run, 14, "audit").names + apis.pick(run, 8, "audit", seed=1).names

    def decided(fates):
        shutil.rmtree(masks := tmp_path / "masks", ignore_errors=True)
        for name, fate in ((name, fates.get(name, "labelled")) for name in drawn):
            strokes = np.where(np.arange(SIZE[0])[:, None] == 5, original.predicted[name], 255).astype(np.uint8)
            labels = dict(labelled=original.truth[name], draft=original.predicted[name], strokes=strokes)
            if fate != "removed":
                save_image(labels[fate], masks / f"{name}.png")
        return apis.decide(run, masks, 0.5, 0.3)

    whole = decided({})
    assert whole.accept and whole.rule.threshold and np.isfinite(whole.shares["disc"]).all()

    @settings(max_examples=12, deadline=None, derandomize=True, database=None)
    @given(
        st.dictionaries(st.sampled_from(drawn[1:]), st.sampled_from(["removed", "draft", "strokes"]), min_size=1)
    )
    def check(fates):
        result = decided(fates)
        assert {*result.accept} <= {*whole.accept} and result.missing == sorted(fates)
        assert (result.rule.threshold or 1) >= whole.rule.threshold and np.isnan(result.shares["disc"][2:]).all()

    check()
    skipped = [name for name in drawn if original.dice[name] < 0.5]
    assert skipped and decided(dict.fromkeys(skipped, "removed")).accept == whole.accept
    assert decided(dict.fromkeys(drawn[14:], "removed")).missing == sorted(drawn[14:])


def test_an_audit_cannot_be_cut_short_once_it_is_decided(original, run, tmp_path):
    drawn = apis.pick(run, 15, "audit").names
    result = apis.decide(
        run, marks_of(original, [n for n in drawn if original.dice[n] > 0.5][:4], tmp_path / "a.csv")
    )
    assert (result.accept, len(result.bad)) == (
        [],
        11,
    ) and "11 of the 15 audited images have no" in result.warnings[0]
    with pytest.raises(ConfigError, match="they stay in the audit"):
        apis.pick(run, 4, "audit")


def test_a_draw_and_its_drafts_are_not_taken_for_those_of_other_predictions(tmp_path):
    made_up_run(tmp_path, NAMES[4:24])
    drawn = apis.pick(run := tmp_path / "run", 10, "audit", tmp_path / "drafts").names
    made_up_run(tmp_path, NAMES[4:24], seed=1, overwrite=True)
    with pytest.raises(DataError, match="have changed since its sample was drawn"):
        apis.decide(run, tmp_path / "drafts", 0.5, confirm=True)
    (marks := tmp_path / "marks.csv").write_text(f"name,mark\n{drawn[0]},good\n")
    assert apis.decide(run, marks, random_sample=True).missing == sorted(drawn[1:])
    assert apis.pick(run, 10, "audit").names == drawn
    with pytest.raises(DataError, match="drafts have not been corrected"):
        apis.decide(run, tmp_path / "drafts", 0.5)


def test_dice_leaves_out_the_stated_background_and_a_wrong_guess_is_refused(tmp_path):
    def bad(classes, **model):
        truth, predicted = made_up_run(tmp_path, NAMES[4:14], overwrite=True, classes=classes, **model)
        result = apis.decide(tmp_path / "run", tmp_path / "truth", 0.5)
        return (
            result.scored,
            result.bad,
            [n for n in truth if f1_score(truth[n].ravel(), predicted[n].ravel()) < 0.5],
        )

    scored, found, expected = bad(["tissue", "polyp"], meta=dict(background=0))
    assert scored == ("polyp",) and found == expected != []
    assert bad(["tissue", "polyp"], meta=dict(background=1))[:2] == (("tissue",), [])
    with pytest.raises(ConfigError, match="does not say which class is the background"):
        bad(["tissue", "polyp"], zero=1)


def test_a_kill_at_any_rename_leaves_one_set_of_decisions(original, run, tmp_path, monkeypatch):
    def files():
        names = ("scores.csv", "rule.json", "decisions.js")
        return {name: (run / name).read_bytes() for name in names if (run / name).exists()}.items()

    def replace_until_killed(*paths):
        if next(renames, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    marks, whole, replace = (
        marks_of(original, apis.pick(run, 50, "audit").names, tmp_path / "a.csv"),
        [],
        os.replace,
    )
    for risk in (0.3, 0.1):
        apis.decide(run, marks, risk=risk)
        whole.append(files())
    for count in range(10):
        renames = iter(range(count))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", replace_until_killed)
            apis.decide(run, marks, risk=0.3)
        assert any(files() <= each for each in whole)
        apis.pick(run, 50, "audit")
        assert files() in whole
        apis.decide(run, marks, risk=0.1)


def test_a_small_audit_says_how_many_more_and_another_seed_adds_them(original, run, tmp_path, capsys):
    first = apis.pick(run, 6, "audit").names
    assert main(["decide", str(run), "--labels", str(marks_of(original, first, tmp_path / "a.csv"))]) == 0
    more = apis.decide(run, tmp_path / "a.csv").more_labels
    assert more >= 3 and f"--for audit --count {more} --seed 1" in capsys.readouterr().out
    second = apis.pick(run, 40, "audit", seed=1)
    assert not {*first} & {*second.names} and second.earlier == 6
    assert apis.pick(run, 6, "audit").names == first and apis.pick(run, 40, "audit", seed=1) == second
    result = apis.decide(run, [tmp_path / "a.csv", marks_of(original, second.names, tmp_path / "b.csv")])
    assert len(result.audited) == 46 and result.accept


def test_a_seed_that_is_given_again_says_what_it_replaces(run, capsys):
    assert [apis.pick(run, count, "audit").replaced for count in (30, 30, 40)] == [0, 0, 30]
    assert main(["pick", str(run), "--count", "10", "--for", "audit"]) == 0
    assert "They replace the 40 that this seed drew before" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="Add --out"):
        apis.pick(run, 10, "audit", format="coco")


def test_labels_that_were_not_drawn_are_refused_unless_they_are_stated_to_be_random(original, run, tmp_path):
    def decide(names, **options):
        return apis.decide(run, marks_of(original, names, tmp_path / "marks.csv"), **options)

    own, best = np.random.default_rng(0).choice(NAMES, 30, replace=False), list(table_of(run))[-30:]
    with pytest.raises(DataError, match=r"did not draw .* --random-sample"):
        decide(own)
    assert not (run / "rule.json").exists()
    with pytest.raises(DataError, match="unlike that of a random sample"):
        decide([name.removeprefix("'") for name in best], random_sample=True)
    drawn = apis.pick(run, 30, "audit").names
    with pytest.raises(DataError, match="did not draw"):
        decide(own)
    stated = decide(own, random_sample=True)
    assert stated.audited == sorted(own) and stated.accept and "were drawn at random" in stated.promise
    for count in (20, 2):
        assert decide(drawn[:count], random_sample=True).missing == sorted(drawn[count:])


def test_labels_beside_the_sample_teach_nothing_but_a_bad_one_is_not_accepted(original, run, tmp_path):
    drawn = apis.pick(run, 50, "audit").names
    before = apis.decide(run, marks := marks_of(original, drawn, tmp_path / "marks.csv"))
    with marks.open("a") as file:
        file.write(f"{before.accept[-1]},bad\n")
    after = apis.decide(run, marks)
    assert (after.accept, after.ignored) == (before.accept[:-1], before.accept[-1:])


def test_a_table_rounded_by_a_german_spreadsheet_decides_alike_and_keeps_its_notes(original, run, tmp_path):
    marks = marks_of(original, apis.pick(run, 50, "audit").names, tmp_path / "marks.csv")
    expected, rows = apis.decide(run, marks), rows_of(run / "scores.csv")
    with (run / "scores.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow([*rows[0], "Notiz"])
        for name, source, *numbers in (row.values() for row in reversed(rows)):
            writer.writerow([name, source, *(cell[:3].replace(".", ",") for cell in numbers), f"{name}; gut"])
    assert apis.decide(run, marks).rule == expected.rule and expected.rule.threshold
    assert all(row["Notiz"] == f"{row['name']}; gut" for row in rows_of(run / "scores.csv", delimiter=";"))
    (run / "scores.csv").unlink()
    assert apis.decide(run, marks).accept == expected.accept and rows_of(run / "scores.csv") == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,mark\n007,good", "needs the columns name and mark"),
        ("name,mark,model\n007,good,mother", "predictions of another model"),
        ("name,mark\n007,ok", "has the marks ok"),
        ("name,mark\n7,good", "names images that .* lacks: 7"),
        ("name,mark\n007,", "has no marks"),
        ("name,mark\n007,good\n'007,bad", "007 is labelled twice"),
    ],
)
def test_unclear_marks_are_refused_and_change_nothing(text, message, run, tmp_path):
    before = (run / "scores.csv").read_bytes()
    (tmp_path / "marks.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        apis.decide(run, tmp_path / "marks.csv")
    assert (run / "scores.csv").read_bytes() == before


def test_marks_as_people_type_them(run, tmp_path):
    (tmp_path / "marks.csv").write_text(
        "\nName; Mark; Model\r\n cafe\u0301 ; Bad; mmodel\r\n'007;GOOD\r\n=1+1;\r\n", "utf-8-sig"
    )
    result = apis.decide(run, tmp_path / "marks.csv", random_sample=True)
    assert (result.audited, result.bad) == (["007", "=1+1", "café"], ["=1+1", "café"])


def test_what_would_give_a_wrong_result_is_refused(original, run, tmp_path):
    masks = masks_of(original, NAMES[4:8], tmp_path / "masks")
    with pytest.raises(ConfigError, match="--min-dice"):
        apis.decide(run, masks)
    with pytest.raises(ConfigError, match="The risk is 10"):
        apis.decide(run, masks, 0.5, 10)
    with pytest.raises(DataError, match="holds the predictions themselves"):
        apis.decide(run, run / "labels", 0.5)
    with pytest.raises(DataError, match=r"holds the image .* itself"):
        apis.decide(run, shutil.copytree(original.root / "images", tmp_path / "copies"), 0.5)
    (tmp_path / "audit.xlsx").touch()
    with pytest.raises(DataError, match="Save it as CSV"):
        apis.decide(run, tmp_path / "audit.xlsx")
    save_image(original.truth[NAMES[4]] * 255, tmp_path / "white" / f"{NAMES[4]}.png")
    with pytest.raises(DataError, match="does not say what mask values mean"):
        apis.decide(run, tmp_path / "white", 0.5)
    save_image(np.zeros((5, 5), np.uint8), masks / f"{NAMES[8]}.png")
    with pytest.raises(DataError, match=NAMES[8]):
        apis.decide(run, masks, 0.5)
    shutil.copy(masks / f"{NAMES[4]}.png", run / "labels")
    with pytest.raises(DataError, match="no longer the prediction"):
        apis.decide(run, masks, 0.5)
    with pytest.raises(DataError, match=r"has no run\.json"):
        apis.decide(tmp_path / "nowhere", masks, 0.5)
    assert not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize("values", [[0, 255], [[9, 9, 9], [9, 0, 9]]])
def test_labels_saved_as_mask_values_are_read_back_as_classes(values, tmp_path):
    truth, predicted = made_up_run(tmp_path, ["a", "b"], values=values)
    apis.decide(tmp_path / "run", tmp_path / "truth", 0.5)
    dice = f1_score(truth["a"].ravel(), predicted["a"].ravel())
    assert float(table_of(tmp_path / "run")["a"]["dice"]) == pytest.approx(dice, abs=1e-5)


def test_picking_for_training_takes_one_frame_of_each_scene(tmp_path):
    rng = np.random.default_rng(0)
    scenes = rng.integers(20, 230, (5, 3, 4, 3)).repeat(8, 1).repeat(8, 2)
    pictures = [(scene + rng.integers(0, 20, (*SIZE, 3))).astype(np.uint8) for scene in scenes for _ in range(6)]
    made_up_run(tmp_path, [f"{scene}_{frame}" for scene in "abcde" for frame in range(6)], pictures=pictures)
    names = apis.pick(tmp_path / "run", 5, "training", tmp_path / "drafts").names
    (marks := tmp_path / "marks.csv").write_text("name,mark\n" + "".join(f"{name},good\n" for name in names))
    assert sorted(name[0] for name in names) == list("abcde")
    assert table_of(tmp_path / "run")[names[0]]["label_next_rank"] == "1"
    with pytest.raises(DataError, match="for training, and not at random"):
        apis.decide(tmp_path / "run", marks, random_sample=True)
    with pytest.raises(ConfigError, match="only 30 images"):
        apis.pick(tmp_path / "run", 31, "training", tmp_path / "more")


def test_a_models_run_is_decided_and_its_rule_is_for_that_model_alone(trained, learned, data_root, tmp_path):
    images, masks, out = data_root / "train", data_root / "trainannot", tmp_path / "out"
    apis.predict(learned.config, learned.checkpoint, images, tmp_path / "scored", labels=masks, outputs=[])
    apis.predict(learned.config, learned.checkpoint, images, out, outputs=["labels"])
    apis.decide(out, masks, 0.5)
    rows = table_of(out)
    assert {n: float(row["dice"]) for n, row in table_of(tmp_path / "scored").items()} == pytest.approx(
        {n: float(row["dice"]) for n, row in rows.items()}, abs=1e-5
    )

    scores = sorted(float(row["expected_dice"]) for row in rows.values())
    rule = tmp_path / "rule.json"
    rule.write_text(json.dumps(json.loads((out / "rule.json").read_text()) | dict(threshold=scores[2])))
    result = apis.predict(learned.config, learned.checkpoint, images, out, outputs=["labels"], rule=rule)
    assert (result.reused, result.accepted) == (len(rows), len(rows) - 2) and "90% confidence" in result.promise
    assert [row["decision"] for row in table_of(out).values()][1:3] == ["review", "accept"]
    assert not (out / "areas.csv").exists() and not (out / "your_edits").exists()
    rule.write_text(
        json.dumps(json.loads(rule.read_text()) | dict(format_version=1, warnings=["Some were skipped."]))
    )
    with pytest.raises(DataError, match=r"promises nothing.*Some were skipped"):
        apis.predict(learned.config, learned.checkpoint, images, out, outputs=["labels"], rule=rule)
    rule = out / "rule.json"
    with pytest.raises(DataError, match="learned for another model"):
        apis.predict(trained.config, trained.checkpoint, images, tmp_path / "other", rule=rule)


def test_a_rule_accepts_nothing_of_a_run_that_is_unfamiliar_as_a_whole(trained, data_root, tmp_path, capsys):
    saved, checkpoint = torch.load(trained.checkpoint, weights_only=True), tmp_path / "model.pth"
    # Most held-out images score below any new one, and a few above, so that no single image is flagged.
    saved["state_dict"]["scorers.FamiliarityScorer.unfamiliarity"] = torch.tensor([-99.0] * 90 + [99.0] * 10)
    torch.save(saved, checkpoint)
    command = ["predict", *map(str, (trained.config, checkpoint, data_root / "train", "--out", tmp_path / "out"))]
    assert main([*command, "--write", "labels"]) == 0
    rule = tmp_path / "out/rule.json"
    assert apis.decide(rule.parent, data_root / "trainannot", 0.5).unfamiliar
    rule.write_text(json.dumps(json.loads(rule.read_text()) | dict(threshold=0)))
    assert main([*command, "--write", "labels", "--rule", str(rule)]) == 0
    assert {(row["decision"], row["unfamiliar"]) for row in table_of(rule.parent).values()} == {
        ("review", "false")
    }
    assert "confidence" not in capsys.readouterr().out + (rule.parent / "decisions.js").read_text()


def test_a_georeferenced_runs_areas_are_also_in_square_metres(tmp_path):
    grid = Grid(SIZE, CRS.from_epsg(32633), Affine(10, 0, 400_000, 0, -10, 5e6))
    truth, predicted = made_up_run(tmp_path, NAMES[4:14], grid=grid)
    apis.decide(tmp_path / "run", tmp_path / "truth", 0.5)
    disc = rows_of(tmp_path / "run/areas.csv")[1]
    areas = [100 * sum(mask.sum() for mask in masks.values()) for masks in (predicted, truth, truth)]
    assert [float(disc[name]) for name in ("predicted_m2", "area_m2", "high_m2")] == pytest.approx(areas, rel=1e-4)
