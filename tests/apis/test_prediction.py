import csv
import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import save_image
from mmengine import Config
from mmseg.apis import inference_model, init_model
from PIL import Image
from scipy.stats import entropy

from mmseg_vbll.apis import predict
from mmseg_vbll.errors import CheckpointError, ConfigError, DataError
from mmseg_vbll.io import decoding
from mmseg_vbll.models import UncertaintyEncoderDecoder


def noise_image(height=40, width=56):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


@pytest.fixture
def images(tmp_path):
    save_image(noise_image(), tmp_path / "in/a.png")
    return tmp_path / "in"


def test_the_files_hold_what_inference_model_gives(trained, images, tmp_path):
    out = tmp_path / "out"
    predict(trained.config, trained.checkpoint, images / "a.png", out, probs=True, device="cpu")
    model = init_model(str(trained.config), str(trained.checkpoint), device="cpu")
    sample = inference_model(model, str(images / "a.png"))

    maps, labels = np.load(out / "maps/a.npz"), Image.open(out / "labels/a.png")
    assert set(maps) == {"total", "aleatoric", "epistemic", "confidence", "novelty", "unknown", "probs"}
    np.testing.assert_array_equal(maps["epistemic"], sample.epistemic_entropy.data[0])
    np.testing.assert_array_equal(labels, sample.pred_sem_seg.data[0])
    np.testing.assert_array_equal(labels, maps["probs"].argmax(0))
    np.testing.assert_allclose(maps["total"], maps["aleatoric"] + maps["epistemic"], atol=1e-6)
    assert labels.getpalette()[3:6] == [128, 0, 0]
    run = json.loads((out / "run.json").read_text())
    assert (run["format_version"], run["complete"], run["images"], run["failed"]) == (1, True, 1, [])


@pytest.mark.parametrize("outputs", [[], ["labels"], ["panels"]])
def test_only_the_chosen_outputs_are_written(outputs, trained, images, tmp_path):
    out = tmp_path / "out"
    predict(trained.config, trained.checkpoint, images, out, outputs=outputs)
    written = {path.relative_to(out).as_posix() for path in out.glob("*/*")}
    assert written == {"records/a.npz", *(f"{kind}/a.png" for kind in outputs)}
    assert "mean_novelty" in (out / "scores.csv").read_text(encoding="utf-8-sig")


def test_native_size_skips_the_resizing_and_slides(trained, images, tmp_path):
    save_image(noise_image(70, 100), images / "a.png")
    cfg = Config.fromfile(trained.config)
    cfg.model.test_cfg = dict(mode="slide", crop_size=(48, 64), stride=(36, 48))
    cfg.dump(tmp_path / "sliding.py")
    cfg.model.test_cfg = dict(mode="whole")
    cfg.test_dataloader.dataset.pipeline.insert(1, dict(type="Resize", scale=(64, 48)))
    cfg.dump(tmp_path / "resizing.py")

    def total(name, **options):
        predict(tmp_path / name, trained.checkpoint, images, tmp_path, outputs=["maps"], overwrite=True, **options)
        return np.load(tmp_path / "maps/a.npz")["total"]

    expected = total("sliding.py")
    assert np.array_equal(total("resizing.py", native_size=True), expected)
    assert not np.array_equal(total("resizing.py"), expected)


def test_folders_are_mirrored_and_names_stay_text(trained, images, tmp_path):
    odd = "=1+1 <b> é #2"
    save_image(noise_image(33, 47), images / "a.JPG")
    save_image(noise_image()[..., 0], images / "deep/a.png")
    save_image(noise_image(), images / f"{odd}.webp")
    for clutter in ("._a.png", "notes.txt"):
        (images / clutter).write_text("not an image")
    out = tmp_path / "out"
    result = predict(trained.config, trained.checkpoint, [images, images / "a.png"], out)

    assert (result.images, result.failed, result.skipped) == (4, {}, 2)
    assert Image.open(out / "labels/a.JPG.png").size == (47, 33)
    assert "probs" not in np.load(out / "maps/deep/a.npz")
    rows = list(csv.DictReader((out / "scores.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["name"] for row in rows} == {"a.JPG", "a.png", "deep/a", f"'{odd}"}
    assert [row["review_rank"] for row in rows] == ["1", "2", "3", "4"]
    expected = [float(row["expected_dice"]) for row in rows]
    assert expected == sorted(expected) and expected[0] < expected[-1]


def test_bad_images_are_named_and_the_rest_are_done(trained, images, tmp_path):
    (images / "empty.png").touch()
    shutil.copy(images / "a.png", images / f"{'a' * 250}.png")
    save_image(noise_image(), images / "cut.jpg")
    (images / "cut.jpg").write_bytes((images / "cut.jpg").read_bytes()[:-500])
    save_image(noise_image()[..., 0].astype(np.uint16) * 16, images / "deep.png")
    page = Image.fromarray(noise_image())
    page.save(images / "stack.tif", save_all=True, append_images=[page])

    result = predict(trained.config, trained.checkpoint, images, tmp_path / "out")
    causes = {
        f"{'a' * 250}.png": "too long a name",
        "cut.jpg": "truncated",
        "deep.png": "--value-range",
        "empty.png": "cannot be read",
        "stack.tif": "2 pages",
    }
    assert result.images == 1
    assert list(result.failed) == [str(images / name) for name in causes]
    assert all(cause in result.failed[str(images / name)] for name, cause in causes.items())
    assert len(json.loads((tmp_path / "out/run.json").read_text())["failed"]) == 5


@pytest.mark.parametrize("model", ["trained", "trained_stock"])
def test_tiny_images_are_padded_and_cropped_again(model, request, tmp_path):
    model, sizes = request.getfixturevalue(model), [(1, 1), (8, 50), (28, 3)]
    for size in sizes:
        save_image(noise_image(*size), tmp_path / f"in/{size}.png")
    predict(model.config, model.checkpoint, tmp_path / "in", tmp_path / "out", outputs=["maps", "review"])
    assert [np.load(tmp_path / f"out/maps/{size}.npz")["total"].shape for size in sizes] == sizes


def test_deep_and_rotated_images_give_the_maps_of_their_plain_forms(trained, images, tmp_path):
    save_image(noise_image()[..., 0], images / "grey.png")
    save_image(noise_image()[..., 0].astype(np.uint16) * 16, images / "deep.png")
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(noise_image())).save(images / "turned.png", exif=exif)
    predict(trained.config, trained.checkpoint, images, tmp_path / "out", outputs=["maps"], value_range=(0, 4080))
    total = {path.stem: np.load(path)["total"] for path in tmp_path.glob("out/maps/*")}
    assert np.array_equal(total["deep"], total["grey"]) and np.array_equal(total["turned"], total["a"])


def test_a_plain_model_gives_its_softmax_and_points_to_fit(trained_stock, images, tmp_path, capsys):
    predict(trained_stock.config, trained_stock.checkpoint, images, tmp_path / "out", probs=True)
    maps = np.load(tmp_path / "out/maps/a.npz")
    assert set(maps) == {"total", "confidence", "probs"} and "mmseg-vbll fit" in capsys.readouterr().err
    np.testing.assert_allclose(maps["total"], entropy(maps["probs"]), atol=1e-5)
    np.testing.assert_allclose(maps["confidence"], maps["probs"].max(0), atol=1e-6)


def test_an_image_that_the_pipeline_shrinks_to_nothing_is_left_out(trained, images, tmp_path):
    cfg = Config.fromfile(trained.config)
    cfg.test_dataloader.dataset.pipeline.insert(1, dict(type="Resize", scale=(64, 48), keep_ratio=True))
    cfg.dump(tmp_path / "resizing.py")
    save_image(noise_image(1, 600), images / "0_line.png")
    result = predict(tmp_path / "resizing.py", trained.checkpoint, images, tmp_path / "out")
    assert (result.images, list(result.failed)) == (1, [str(images / "0_line.png")])


def test_an_earlier_run_is_replaced_only_on_request_and_is_never_an_input(trained, images):
    out = images / "out"
    predict(trained.config, trained.checkpoint, images, out)
    (out / "panels/notes.png").write_text("mine")
    (images / "a.png").rename(images / "b.png")
    with pytest.raises(DataError, match="--overwrite"):
        predict(trained.config, trained.checkpoint, images, out, probs=True)
    assert predict(trained.config, trained.checkpoint, images, out, overwrite=True).images == 1
    assert [path.name for path in (out / "labels").iterdir()] == ["b.png"]
    assert (out / "panels/notes.png").read_text() == "mine"
    with pytest.raises(DataError, match="where the outputs would go"):
        predict(trained.config, trained.checkpoint, out / "panels", out, overwrite=True)


def test_a_users_own_labels_are_never_overwritten(trained, images, tmp_path):
    shutil.copytree(images, tmp_path / "labels")
    with pytest.raises(DataError, match="is not from mmseg-vbll"):
        predict(trained.config, trained.checkpoint, images, tmp_path, overwrite=True)
    assert (tmp_path / "labels/a.png").read_bytes() == (images / "a.png").read_bytes()


def test_a_failed_write_leaves_no_broken_file(trained, images, tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        predict(trained.config, trained.checkpoint, images, tmp_path / "out")
    assert not list(tmp_path.glob("out/*/*"))
    assert json.loads((tmp_path / "out/run.json").read_text())["complete"] is False


def test_unusable_arguments_are_refused_before_anything_is_written(trained, trained_stock, images, tmp_path):
    (tmp_path / "cut.pth").write_bytes(trained.checkpoint.read_bytes()[:5000])
    torch.save(dict(state_dict={}), tmp_path / "bare.pth")
    (tmp_path / "nothing").mkdir()
    good = dict(config=trained.config, checkpoint=trained.checkpoint, inputs=images, out_dir=tmp_path / "out")
    for change, error, message in [
        (dict(config=tmp_path / "no.py"), ConfigError, "no.py is not a file"),
        (dict(config=trained.checkpoint), ConfigError, "is not a config"),
        (dict(config=trained_stock.config), CheckpointError, "does not fit the config"),
        (dict(value_range=(5, 5)), ConfigError, "is not a range"),
        (dict(labels=tmp_path / "no"), DataError, "no is not a folder"),
        (dict(checkpoint=tmp_path / "no.pth"), CheckpointError, "no.pth is not a file"),
        (dict(checkpoint=tmp_path / "cut.pth"), CheckpointError, "cut.pth is damaged"),
        (dict(checkpoint=trained.config), CheckpointError, "is not a checkpoint"),
        (dict(checkpoint=tmp_path / "bare.pth"), CheckpointError, "bare.pth does not fit"),
        (dict(checkpoint=trained_stock.checkpoint), CheckpointError, "iter_4.pth is .* no posterior"),
        (dict(inputs=tmp_path / "no"), DataError, "does not exist"),
        (dict(inputs=tmp_path / "nothing"), DataError, "no images"),
        (dict(outputs=["pictures"]), ConfigError, "'pictures' is not an output"),
        (dict(outputs=["labels"], probs=True), ConfigError, "Write the maps too"),
        (dict(device="abacus"), ConfigError, "--device cpu"),
    ]:
        with pytest.raises(error, match=message):
            predict(**good | change)
    assert not (tmp_path / "out").exists()


def test_an_input_that_is_too_large_loops_or_collides_stops_no_other(trained, images, tmp_path, monkeypatch):
    decode, extract = Image.open, UncertaintyEncoderDecoder.extract_feat
    # No machine has 2^60 bytes, so NumPy and torch raise their real errors.
    monkeypatch.setattr(Image, "open", lambda p: np.empty(2**60, bool) if "huge" in str(p) else decode(p))
    monkeypatch.setattr(
        UncertaintyEncoderDecoder,
        "extract_feat",
        lambda self, inputs: torch.empty(2**58) if inputs.shape[2] == 64 else extract(self, inputs),
    )
    for name in ("huge.png", "sub.jpg", "sub.png/b.png"):
        save_image(noise_image(), images / name)
    save_image(noise_image(64), images / "big.png")
    (images / "loop.png").symlink_to("loop.png")
    result = predict(trained.config, trained.checkpoint, images, tmp_path / "out", outputs=["labels"])
    causes = {"huge.png": "MemoryError", "big.png": "allocate", "sub.jpg": "collide", "loop.png": "broken link"}
    assert result.images == 2 and len(result.failed) == 4 and (tmp_path / "out/labels/sub.png/b.png").exists()
    assert all(cause in result.failed[str(images / name)] for name, cause in causes.items())
    assert Image.MAX_IMAGE_PIXELS < decoding.MAX_PIXELS


@pytest.mark.parametrize(
    "error", [RuntimeError("shapes cannot be multiplied"), cv2.error("(-215:Assertion failed)")]
)
def test_any_other_error_is_not_blamed_on_the_image(error, trained, images, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(UncertaintyEncoderDecoder, "extract_feat", fail)
    with pytest.raises(type(error)):
        predict(trained.config, trained.checkpoint, images, tmp_path / "out")


def test_a_missing_compiler_ends_the_run_with_one_message(trained, data_root, tmp_path, monkeypatch):
    def no_compiler(*arguments):
        raise RuntimeError("No working C++ compiler found\nSet TORCH_LOGS for more")

    predict_bayesian = UncertaintyEncoderDecoder.coarse
    monkeypatch.setattr(
        UncertaintyEncoderDecoder,
        "coarse",
        lambda self, *batch, **more: no_compiler() if self.compiled else predict_bayesian(self, *batch, **more),
    )
    with pytest.raises(ConfigError, match=r"failed \(No working C\+\+ compiler found\).*leave out --compile"):
        predict(trained.config, trained.checkpoint, data_root / "test", tmp_path, compiled=True)
