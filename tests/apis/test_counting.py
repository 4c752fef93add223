"""Objects through `predict`, `pick` and `decide`."""

import json
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import rasterio
import torch
from helpers import save_image
from object_helpers import CLASSES, disc_run, disc_scene, discs, planes_of, rows_of, write_run
from PIL import Image
from pycocotools.coco import COCO
from raster_helpers import write_geotiff

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import DRAFT_FORMATS
from mmseg_vbll.io.geotiff import read_grid
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.objects.settings import OBJECTS_KEY, Cleaning, ObjectSpec

MASKS = MaskSpec.of_indices(dict(classes=CLASSES)).as_stored()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("discs")
    return SimpleNamespace(root=root, truth=disc_run(root, 40)[1])


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original.root / "run", tmp_path / "run")


def correct(folder, masks):
    """Paint each PNG draft with a mask of class indices."""
    for name, mask in masks.items():
        draft = Image.open(path := folder / f"masks/{name}.png")
        draft.putdata(mask.ravel().tolist())
        draft.save(path)
    return folder


def audit(run, original, count=20):
    names = apis.pick(run, count, "audit", run.parent / "audit").names
    return correct(run.parent / "audit", {name: np.minimum(original.truth[name], 1) for name in names}), names


def is_real(row, truth):
    return truth[row["name"]][int(float(row["y"])), int(float(row["x"]))] > 0


def test_an_audit_decides_on_objects_and_gives_counts(run, original, capsys):
    folder, names = audit(run, original)
    scores = (run / "scores.csv").read_text()
    assert main(["decide", str(run), "--labels", str(folder), "--confirm"]) == 0
    objects, counts, said = rows_of(run / "objects.csv"), rows_of(run / "counts.csv"), capsys.readouterr().out
    for row in objects:
        assert (row["decision"] == "audited") == (row["name"] in names)
        assert row["verdict"] == (
            "" if row["name"] not in names else "real" if is_real(row, original.truth) else "false"
        )
    accepted = [is_real(row, original.truth) for row in objects if row["decision"] == "accept"]
    assert len(accepted) > 80 and np.mean(accepted) >= 0.9
    assert "at most 10% of the accepted objects are false, if the 20 audited images" in said

    truth = {name: (numbers.max(), np.count_nonzero(numbers)) for name, numbers in original.truth.items()}
    for at, column in enumerate(["count", "pixels"]):
        bounds = {row["name"]: (int(row[f"{column}_low"]), int(row[f"{column}_high"])) for row in counts}
        assert all(bounds[name] == (truth[name][at],) * 2 for name in names)
        assert np.mean([low <= truth[n][at] <= high for n, (low, high) in bounds.items() if n not in names]) > 0.6
        assert np.mean([(high - low) / high for name, (low, high) in bounds.items() if name not in names]) < 0.5
    total, labelled = rows_of(run / "areas.csv")[1], sum(truth[name][0] for name in names)
    assert int(total["count_low"]) <= sum(count for count, _ in truth.values()) <= int(total["count_high"])
    missed = 1 - sum(row["verdict"] == "real" for row in objects) / labelled
    assert float(total["missed_share"]) == pytest.approx(missed, abs=1e-5)
    assert f"misses {missed:.0%} of the {labelled} audited" in said
    # With no least Dice, no image is judged.
    assert (run / "scores.csv").read_text() == scores and "accepted images" not in said


def test_a_skipped_image_counts_as_all_false_and_allows_no_interval(run, original):
    folder, names = audit(run, original)
    whole = apis.decide(run, folder, 0.5, confirm=True)
    assert whole.accept or whole.review
    for name in names[:4]:
        (folder / f"masks/{name}.png").unlink()
    result = apis.decide(run, folder, confirm=True)
    assert result.objects.accept == 0 < whole.objects.accept and result.objects.promise is None
    assert np.isnan(result.objects.totals["disc"].count) and not result.objects.has_intervals
    assert {row["count_low"] for row in rows_of(run / "counts.csv")} == {""}


def test_marks_and_small_audits_promise_nothing_of_objects(run, original, tmp_path):
    folder, names = audit(run, original, 8)
    result = apis.decide(run, folder, confirm=True).objects
    assert result.promise is None and not result.has_intervals
    (tmp_path / "marks.csv").write_text("name,mark\n" + "".join(f"{name},good\n" for name in names))
    assert "No corrected mask" in apis.decide(run, tmp_path / "marks.csv").objects.notes[0]
    assert {row["decision"] for row in rows_of(run / "objects.csv")} == {"review"}


@pytest.mark.parametrize("format", DRAFT_FORMATS)
@pytest.mark.parametrize("background", [0, None])
def test_untouched_drafts_are_known_and_hold_the_same_objects(format, background, tmp_path):
    mask = discs((90, 120), [(12, 12), (24, 12), (119, 2)], 7) + discs((90, 120), [(70, 50)], 35) > 0
    mask[45:55, 65:75], mask[80, 5] = False, True
    planes = dict.fromkeys("abc", planes_of(np.where(mask, 0.9, 0.1)))
    spec = ObjectSpec(["land", "pond"] if background is None else CLASSES, {1: Cleaning(0, 10, 10, True)})
    run = write_run(tmp_path, planes, spec, background=background)
    given = len(rows_of(run / "objects.csv"))
    apis.pick(run, 3, "audit", tmp_path / "audit", format=format)
    with pytest.raises(DataError, match="have not been corrected"):
        apis.decide(run, tmp_path / "audit")
    result = apis.decide(run, tmp_path / "audit", confirm=True).objects
    (total,) = result.totals.values()
    assert (result.real, result.false, total.count) == (given, 0, given)


def test_a_draft_has_one_simple_polygon_for_each_object(tmp_path):
    numbers = discs((200, 260), [(100, 100)], 90) + 2 * discs((200, 260), [(230, 20)], 5)
    numbers[90:110, 90:110] = 0
    run = write_run(
        tmp_path, dict(a=planes_of(np.where(numbers, 0.9, 0.1))), ObjectSpec(CLASSES, {1: Cleaning(0)})
    )
    for format in ("coco", "labelme"):
        apis.pick(run, 1, "training", tmp_path / format, format=format)
    coco = COCO(tmp_path / "coco/annotations/instances_default.json")
    for number, entry in enumerate(sorted(coco.anns.values(), key=lambda entry: -entry["area"]), 1):
        drawn, exact = coco.annToMask(entry) > 0, numbers == number
        assert (drawn & exact).sum() / (drawn | exact).sum() >= 0.95 and not drawn[95:105, 95:105].any()
        assert len(entry["segmentation"]) == 1 and len(entry["segmentation"][0]) <= 2 * 40
    shapes = json.loads((tmp_path / "labelme/a.json").read_text())["shapes"]
    assert [shape["label"] for shape in shapes] == ["disc", "_background_", "disc"] and len(coco.anns) == 2
    assert max(len(shape["points"]) for shape in shapes) <= 40


def test_masks_tell_touching_objects_apart_by_their_values_or_else_by_shape(tmp_path):
    # The first two overlap too far to have a neck.
    instances = discs((40, 90), [(15, 20), (21, 20), (50, 20), (66, 20)], 9)
    run = write_run(tmp_path, dict(a=planes_of(np.where(instances, 0.9, 0.1))), masks=MASKS)
    for folder, mask, count in (("numbered", instances, 4), ("plain", np.uint8(255) * (instances > 0), 3)):
        save_image(mask, tmp_path / folder / "a.png")
        with pytest.raises(DataError, match="write cell=rest"):
            apis.decide(run, tmp_path / folder, confirm=True)
        result = apis.decide(run, tmp_path / folder, confirm=True, classes=["background=0", "disc=rest"]).objects
        assert (result.totals["disc"].count, len(result.notes)) == (count, folder == "plain")


def test_unknown_objects_are_audited_in_drafts_or_by_masks_of_their_own(tmp_path):
    known, strange = discs((64, 96), [(20, 20)]), discs((64, 96), [(70, 20), (70, 50)])
    planes = planes_of(np.where(known, 0.9, 0.1)) | dict(unknown=np.where(strange, 7, 0).astype("f4"))
    run = write_run(tmp_path, dict(a=planes), ObjectSpec(CLASSES, dict.fromkeys([1, 2], Cleaning(0))))
    apis.pick(run, 1, "audit", tmp_path / "audit")
    assert np.array_equal(Image.open(tmp_path / "audit/masks/a.png"), known + 2 * (strange > 0))
    decided = apis.decide(run, correct(tmp_path / "audit", dict(a=known + 2 * (strange == 1))), confirm=True)
    assert decided.shares["disc"][1:] == pytest.approx([known.mean()] * 3)
    result = decided.objects
    assert (result.real, result.false, result.totals["unknown"].count) == (2, 1, 1)

    save_image((strange == 2).astype(np.uint8), tmp_path / "anomalies/a.png")
    result = apis.decide(run, tmp_path / "anomalies", unknown=[1]).objects
    assert (result.real, result.false, result.review) == (1, 1, 1)
    apis.pick(run, 1, "training", tmp_path / "training")
    assert list(json.loads((tmp_path / "training/drafts.json").read_text())["classes"]) == CLASSES


@pytest.mark.parametrize("georeferenced", [True, False])
def test_windows_audit_one_scene(georeferenced, tmp_path):
    truth, probability = disc_scene(np.random.default_rng(0), (330, 400))
    picture, planes, grid = (
        np.random.default_rng(0).integers(1, 255, (330, 400, 3), np.uint8),
        planes_of(probability),
        None,
    )
    if georeferenced:
        write_geotiff(tmp_path / "images/scene.tif", picture)
        grid, planes["valid"] = read_grid(tmp_path / "images/scene.tif"), np.ones(truth.shape, bool)
        planes["valid"][:64, :64], truth[:64, :64] = False, 0
    else:
        save_image(picture, tmp_path / "images/scene.png")
    run, folder = write_run(tmp_path, dict(scene=planes), grid=grid), tmp_path / "audit"
    picked = apis.pick(run, 25, "audit", folder, window=64)
    assert picked.images == 42 - georeferenced
    masks = {}
    for name in picked.names:
        left, top = (int(part[1:]) for part in name.split("_")[1:3])
        masks[name] = np.minimum(truth[top : top + 64, left : left + 64], 1)
        assert np.array_equal(Image.open(folder / f"images/{name}.png"), picture[top : top + 64, left : left + 64])
        for kind in ("images", "masks") if georeferenced else ():
            with rasterio.open(folder / f"{kind}/{name}.png") as file:
                assert (file.crs, file.xy(0, 0)) == (grid.crs, rasterio.transform.xy(grid.transform, top, left))

    result = apis.decide(run, correct(folder, masks), confirm=True)
    _, _, low, high = result.shares["disc"]
    total, (row,) = result.objects.totals["disc"], rows_of(run / "counts.csv")
    assert low < np.count_nonzero(truth) / (truth.size - 64 * 64 * georeferenced) < high
    assert total.low < len(np.unique(truth)) - 1 < total.high
    assert (int(row["count_low"]), int(row["count_high"])) == (total.low, total.high)
    assert int(row["pixels_low"]) < np.count_nonzero(truth) < int(row["pixels_high"])
    assert "25 audited windows" in result.objects.promise and not result.accept
    assert ("area_m2" in rows_of(run / "areas.csv")[0]) == georeferenced
    with pytest.raises(ConfigError, match="stay in the audit"):
        apis.pick(run, 5, "audit", tmp_path / "fewer", window=64)
    apis.pick(run, 5, "audit", tmp_path / "larger", window=128)
    with pytest.raises(DataError, match="Each size is an audit of its own"):
        apis.decide(run, [folder, tmp_path / "larger"], confirm=True)
    assert not {*apis.pick(run, 5, "audit", tmp_path / "more", window=64, seed=1).names} & {*picked.names}


def test_windows_that_cut_most_objects_give_areas_but_no_count(tmp_path):
    truth = discs((64, 64), [(16, 16), (48, 48)], 12)
    run = write_run(tmp_path, dict(a=planes_of(np.where(truth, 0.9, 0.1))))
    apis.pick(run, 10, "audit", tmp_path / "audit", window=16, format="coco")
    result = apis.decide(run, tmp_path / "audit", confirm=True)
    assert "Draw larger windows" in result.objects.notes[0] and np.isnan(result.objects.totals["disc"].count)
    assert np.isfinite(result.shares["disc"]).all()
    for options in (dict(window=8, out_dir=tmp_path / "new"), dict(window=16)):
        with pytest.raises(ConfigError, match="--window"):
            apis.pick(run, 1, "audit", **options)


def test_windows_vouch_for_no_object_that_they_cut_and_allow_for_those_they_miss(tmp_path):
    predicted, truth = discs((64, 128), [(16, 16), (48, 16), (80, 48), (32, 48)]), np.zeros((64, 128), np.uint8)
    # One lies half beyond a side that its window does not show. Another, which is missed, only touches a side.
    truth[(predicted > 0) & (predicted != 2)], truth[10:23, 42:70], truth[5:15, 96:106] = 1, 1, 1
    run = write_run(tmp_path, dict(a=planes_of(np.where(predicted, 0.9, 0.1))))
    names = apis.pick(run, 8, "audit", tmp_path / "audit", window=32).names
    corners = {name: [int(part[1:]) for part in name.split("_")[1:3]] for name in names}
    masks = {name: truth[top : top + 32, left : left + 32] for name, (left, top) in corners.items()}
    total = apis.decide(run, correct(tmp_path / "audit", masks), confirm=True).objects.totals["disc"]
    assert total.low <= 5 <= total.high
    verdicts = {row["x"]: row["verdict"] for row in rows_of(run / "objects.csv")}
    assert verdicts == {"16.5": "real", "48.5": "false", "80.5": "real", "32.5": ""}


def test_objects_under_void_are_not_judged_and_many_allow_no_count(tmp_path):
    numbers = discs((40, 400), [(x, 20) for x in range(10, 400, 16)])
    run = write_run(tmp_path, dict(a=planes_of(np.where(numbers, 0.9, 0.1))))
    for hidden, count in ((1, 25), (3, np.nan)):
        save_image(np.select([numbers > hidden, numbers > 0], [1, 255]).astype(np.uint8), tmp_path / "truth/a.png")
        result = apis.decide(run, tmp_path / "truth", confirm=True).objects
        np.testing.assert_equal((result.review, result.false, result.totals["disc"].count), (hidden, 0, count))


@pytest.mark.parametrize("format", ["png", "coco"])
def test_drafts_from_before_the_objects_are_split_by_shape(format, tmp_path):
    planes = dict(a=planes_of(np.where(discs((40, 60), [(15, 20), (31, 20)], 9), 0.9, 0.1)))
    apis.pick(write_run(tmp_path, planes, spec=None), 1, "audit", tmp_path / "audit", format=format)
    result = apis.decide(write_run(tmp_path, planes), tmp_path / "audit", confirm=True).objects
    assert result.totals["disc"].count == 2 and "split by shape" in result.notes[0]


@pytest.mark.parametrize("format", ["labelme", "coco"])
def test_thin_objects_and_sieves_come_back_whole(format, tmp_path):
    mask, rng = np.zeros((200, 200), np.uint8), np.random.default_rng(0)
    for start in rng.uniform(20, 140, (8, 2)):
        points = (start + np.cumsum(rng.normal(rng.normal(0, 4, 2), 3, (14, 2)), 0)).astype(np.int32)
        cv2.polylines(mask, [points[:7]], False, 1, 4), cv2.polylines(mask, [points[6:]], False, 1, 1)
    mask[160:], mask[170:195, 60:150] = 0, 1
    mask[174:192:6, 64:146:6], mask[np.r_[170:190], np.r_[10:30]] = 0, 1
    run = write_run(
        tmp_path, dict(a=planes_of(np.where(mask, 0.9, 0.1))), ObjectSpec(CLASSES, {1: Cleaning(0, 5, 0)})
    )
    apis.pick(run, 1, "audit", tmp_path / "audit", format=format)
    with pytest.raises(DataError, match="have not been corrected"):
        apis.decide(run, tmp_path / "audit")
    (total,) = apis.decide(run, tmp_path / "audit", confirm=True).objects.totals.values()
    assert (total.count, total.missed) == (total.predicted, 0)


def test_the_runs_own_objects_are_no_labels(tmp_path):
    run, _ = disc_run(tmp_path, 3)
    (tmp_path / "copy").mkdir()
    shutil.copy(run / "objects.json", tmp_path / "copy/instances.json")
    with pytest.raises(DataError, match="exactly the predictions"):
        apis.decide(run, tmp_path / "copy")


def test_decisions_on_images_follow_new_labels(run, original):
    folder, names = audit(run, original)
    assert apis.decide(run, folder, 0.5, confirm=True).accept
    result = apis.decide(run, correct(folder, {name: 0 * original.truth[name] for name in names}), confirm=True)
    assert result.min_dice == 0.5 and "accept" not in {row["decision"] for row in rows_of(run / "scores.csv")}


def test_settings_that_changed_after_the_draw_are_named(tmp_path):
    run, _ = disc_run(tmp_path, 4)
    apis.pick(run, 3, "audit")
    assert not [
        note for note in apis.decide(run, tmp_path / "truth", confirm=True).objects.notes if "since" in note
    ]
    disc_run(tmp_path, 4, spec=ObjectSpec(CLASSES, {1: Cleaning(least_size=50)}))
    assert "changed since the audit" in apis.decide(run, tmp_path / "truth", confirm=True).objects.notes[-1]


def test_a_dropped_speck_takes_the_class_around_it(tmp_path):
    labels = np.zeros((30, 60), np.int16)
    labels[:, 30:], labels[10:12, 45:47], labels[10:12, 10:12] = 2, 1, 1
    planes = planes_of(np.full(labels.shape, 0.9)) | dict(labels=labels)
    run = write_run(tmp_path, dict(a=planes), ObjectSpec(["background", "car", "grass"], {1: Cleaning()}))
    apis.pick(run, 1, "training", tmp_path / "drafts")
    assert np.array_equal(Image.open(tmp_path / "drafts/masks/a.png"), np.tile(labels[0], (30, 1)))


def test_a_trained_model_gives_the_same_objects_in_files_and_in_python(trained, data_root, tmp_path, capsys):
    files, path = (trained.config, trained.checkpoint), data_root / "test/0.png"
    command = ["predict", *map(str, files), str(path), "--out", str(tmp_path / "run"), "--write", "labels"]
    assert main(command) == 0
    model = json.loads((tmp_path / "run/run.json").read_text())["model"]
    # Adding objects needs no --overwrite, and leaves rules and marks valid.
    assert main([*command, "--objects", "--least-size", "3", "--no-split"]) == 0
    stored, rows = json.loads((tmp_path / "run/run.json").read_text()), rows_of(tmp_path / "run/objects.csv")
    assert stored["model"] == model and "Objects: " in capsys.readouterr().out
    objects = apis.Inferencer(*files, objects=True, least_size=3, split=False)(path)["objects"]
    assert rows and [(o["class"], o["pixels"], o["confidence"]) for o in objects] == [
        (row["class"], int(row["pixels"]), float(row["confidence"])) for row in rows
    ]

    # An older checkpoint has no settings, and learns the same from its config's masks.
    saved = torch.load(trained.checkpoint, weights_only=True)
    learned = saved["meta"].pop(OBJECTS_KEY)["classes"]
    torch.save(saved, tmp_path / "old.pth")
    apis.predict(trained.config, tmp_path / "old.pth", path, tmp_path / "old", outputs=[], objects=True)
    again = json.loads((tmp_path / "old/run.json").read_text())["objects"]["classes"]
    assert {entry.pop("label"): entry for entry in again} == learned


def test_settings_without_objects_and_a_plain_models_unknown_are_refused(trained_stock):
    files = trained_stock.config, trained_stock.checkpoint
    with pytest.raises(ConfigError, match="--least-size is a setting of objects"):
        apis.Inferencer(*files, least_size=3)
    with pytest.raises(ConfigError, match="no `unknown` map"):
        apis.Inferencer(*files, objects=["unknown"])
