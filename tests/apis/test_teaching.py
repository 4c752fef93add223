"""`teach` with no page, and the model folder that it leaves."""

import queue
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.request import url2pathname

import numpy as np
import pytest
import torch
from dinov2_helpers import short_fits
from folder_helpers import write_pairs
from round_helpers import masks_in
from teaching_helpers import click_classes, tiny_session

from mmseg_vbll import apis
from mmseg_vbll.cli.commands import main
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io.annotations.answers import Journal
from mmseg_vbll.teaching import background, taught_model
from mmseg_vbll.teaching.simulation import MaskReader


@pytest.fixture(scope="module", autouse=True)
def quick():
    with short_fits():
        yield


def run(*arguments):
    return main(list(map(str, arguments)))


def teach(root, out, backbone, **options):
    options = dict(answers=root / "masks", count=30) | options
    return apis.teach(root / "images", out, backbone=backbone and str(backbone), **options)


@pytest.fixture(scope="module")
def taught(tmp_path_factory, tiny_dinov2, quick):
    root = tmp_path_factory.mktemp("teach")
    masks = write_pairs(root, count=6)
    result = teach(root, root / "model", tiny_dinov2.folder)
    return SimpleNamespace(root=root, masks=masks, result=result, folder=root / "model")


def assert_saved_as_shown(session):
    """Returns the saved model's distribution of the logits on image 1."""
    session.save()
    model = LoadedModel.load(session.folder / "config.py", session.folder / "model.pth")
    features, head = session.encoder.features(1), model.model.decode_head
    with torch.no_grad():
        logits = head.distribution(head.features(features.levels[:2]))
    assert torch.allclose(logits.mean, session.knowledge().logits(features), atol=1e-3)
    outputs = apis.Inferencer(session.folder / "config.py", session.folder / "model.pth")(
        session.encoder.images.root / "n1.png"
    )
    assert (outputs["labels"] == session.layers(1).labels).mean() > 0.995
    assert np.isfinite(outputs["unknown"]).all() and not model.model.has_width
    return logits


def test_the_saved_model_has_the_learners_logits_and_variance(tmp_path, tiny_dinov2, monkeypatch):
    monkeypatch.setattr(taught_model, "_LEAST_DRAWS", 400)
    # The images are then a little wider than a window.
    monkeypatch.setattr("mmseg_vbll.models.backbones.frozen._WINDOW", 5)
    masks = write_pairs(tmp_path)
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        click_classes(session, masks["n0"])
        session.add_class("never labelled")
        saved = assert_saved_as_shown(session).moments()[1][0, 0].flatten()
        rows = session.encoder.features(1).at(np.argwhere(np.ones((32, 48))))
        wanted = taught_model._VARIANCE_SHARE * session.knowledge().learner.whitened(rows).square().sum(1)
        assert torch.allclose(saved, wanted, rtol=0.5) and session.state().saved


def test_answers_are_the_masks_and_the_model_predicts(taught, tmp_path):
    strokes = Journal(taught.folder).strokes.values()
    assert len(strokes) == 30 and sum("question" not in stroke.notes for stroke in strokes) == 6
    for stroke in strokes:
        ((x, y),) = stroke.points
        assert stroke.label == taught.masks[stroke.image[:2]][int(y), int(x)]
    files = taught.result.config, taught.result.checkpoint
    result = apis.predict(*files, taught.root / "images", tmp_path / "run", labels=taught.root / "masks")
    assert result.metrics["mIoU"] > 70


def test_the_rest_of_the_masks_changes_nothing(taught, tiny_dinov2, tmp_path, monkeypatch):
    first = list(Journal(taught.folder).strokes.values())
    read, answer, images = MaskReader._mask, MaskReader.answer, taught.root / "images"

    def only_where_asked(reader, image):
        mask = (read(reader, image) + 1) % 3
        for stroke in (stroke for stroke in first if stroke.image == f"n{image}.png"):
            mask[int(stroke.points[0][1]), int(stroke.points[0][0])] = stroke.label
        return mask

    def after_first_clicks(reader, question):
        monkeypatch.setattr(MaskReader, "_mask", only_where_asked)
        return answer(reader, question)

    monkeypatch.setattr(MaskReader, "answer", after_first_clicks)
    teach(images.parent, tmp_path, tiny_dinov2.folder)
    second = Journal(tmp_path).strokes.values()
    assert [(s.image, s.points, s.label) for s in second] == [(s.image, s.points, s.label) for s in first]


def test_the_same_command_goes_on_and_leaves_a_finished_model_alone(tmp_path, tiny_dinov2, capsys):
    write_pairs(tmp_path)
    (tmp_path / "masks/n3.png").unlink()
    command = ["teach", tmp_path / "images", "--out", tmp_path / "out", "--answers", tmp_path / "masks"]
    stamps = []
    for count in (8, 8, 10):
        assert run(*command, "--backbone", tiny_dinov2.folder, "--count", count) == 0
        stamps.append((tmp_path / "out/model.pth").stat().st_ino)
        assert len(Journal(tmp_path / "out").strokes) == count
    assert stamps[0] == stamps[1] and "4 answers, and 6 clicks" in capsys.readouterr().out


def test_unreadable_images_and_masks_are_listed_and_the_rest_is_done(tmp_path, tiny_dinov2, capsys):
    write_pairs(tmp_path)
    for broken in ("images/n2.png", "masks/n3.png"):
        (tmp_path / broken).write_text("no image")
    command = ["teach", tmp_path / "images", "--answers", tmp_path / "masks", "--count", 8]
    command += ["--backbone", tiny_dinov2.folder]
    assert run(*command, "--out", tmp_path / "out") == 1 and (tmp_path / "out/model.pth").exists()
    assert "cannot be used: n2.png, n3.png\n" in capsys.readouterr().out
    assert len(Journal(tmp_path / "out").strokes) == 8
    for broken in ("images/n0.png", "images/n1.png"):
        (tmp_path / broken).write_text("no image")
    assert run(*command, "--out", tmp_path / "none") == 2


def test_from_a_model_keeps_its_predictions_and_adds_a_class(taught, tmp_path):
    shutil.copytree(taught.root / "images", tmp_path / "images")
    source = shutil.copytree(taught.folder, tmp_path / "source")
    before = apis.Inferencer(taught.result.config, taught.result.checkpoint)(tmp_path / "images/n1.png")["labels"]
    with tiny_session(tmp_path, None, start_from=source) as session:
        assert (session.layers(1).labels == before).mean() > 0.995
        assert_saved_as_shown(session)
        with pytest.raises(DataError, match="cannot be removed"):
            session.remove_class(2)
        session.paint("new", 1, session.add_class("d"), [(4, 4)], 3)
    shutil.rmtree(source)
    with tiny_session(tmp_path, None) as session:
        after = session.layers(1).labels
        assert after[4, 4] == 3 and (after == before)[after != 3].mean() > 0.95
        assert_saved_as_shown(session)


def test_a_fitted_models_held_out_images_get_no_answers(taught, tiny_dinov2, tmp_path):
    write_pairs(tmp_path / "data")
    config = apis.init(tmp_path / "data", tmp_path / "few.py", backbone=str(tiny_dinov2.folder)).config
    apis.fit(config, None, tmp_path / "few")
    (held,), copy = masks_in(config, "val"), shutil.copytree(tmp_path / "data", tmp_path / "copy")
    for count, source in ((15, tmp_path / "few"), (30, None)):
        teach(copy, tmp_path / "out", None, start_from=source, count=count)
    assert {f"n{number}.png" for number in range(4)} - Journal(tmp_path / "out").by_image().keys() == {
        f"{held}.png"
    }


def test_a_folder_is_not_mixed_up(taught, tiny_dinov2, tmp_path):
    write_pairs(tmp_path, images="images/other{}.png", masks="masks/other{}.png")
    with pytest.raises(DataError, match="lacks n"):
        teach(tmp_path, taught.folder, tiny_dinov2.folder)
    namesakes = shutil.copytree(taught.root, tmp_path / "namesakes")
    shutil.copy(namesakes / "images/n0.png", namesakes / "images/n1.png")
    with pytest.raises(DataError, match="other images by such names"):
        teach(namesakes, taught.folder, tiny_dinov2.folder)
    with pytest.raises(DataError, match="Give the masks' values those names"):
        teach(taught.root, taught.folder, tiny_dinov2.folder, classes=["a=0", "b=1", "c=2"])
    with pytest.raises(ConfigError, match="started from no model"):
        teach(taught.root, taught.folder, None, start_from=taught.folder)
    with pytest.raises(ConfigError, match="too few"):
        teach(taught.root, tmp_path / "new", tiny_dinov2.folder, count=5)
    with pytest.raises(ConfigError, match="go with --answers"):
        apis.teach(taught.root / "images", tmp_path / "new", count=5)
    assert len(Journal(taught.folder).strokes) == 30 and not (tmp_path / "new").exists()


def test_the_model_is_saved_once_the_labels_rest(tmp_path, tiny_dinov2):
    masks = write_pairs(tmp_path)
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        click_classes(session, masks["n0"])
        saved = []

        def wait(seconds):
            saved.append(session.state().saved)
            return len(saved) == 3

        background._save_when_idle(session, SimpleNamespace(wait=wait))
        assert saved == [False, False, True]


def test_the_token_stays_off_the_browsers_command_line(tiny_dinov2, tmp_path, monkeypatch, capsys):
    pytest.importorskip("uvicorn")
    opened, url = queue.Queue(), "http://127.0.0.1:1/?token=secret"

    def serve(session, sock, on_ready):
        on_ready(url)
        address = opened.get(timeout=60)
        file = Path(url2pathname(address.removeprefix("file://")))
        assert "secret" not in address and url in file.read_text() and not file.parent.stat().st_mode & 0o077

    monkeypatch.setattr("webbrowser.open", opened.put)
    monkeypatch.setattr("mmseg_vbll.teaching.server.serve", serve)
    write_pairs(tmp_path)
    flags = ["--out", tmp_path / "out", "--port", 0, "--classes", "a", "b", "--backbone", tiny_dinov2.folder]
    assert run("teach", tmp_path / "images", *flags) == 0
    assert "no model yet" in capsys.readouterr().out and Journal(tmp_path / "out").classes == ["a", "b"]


@pytest.mark.slow
def test_the_folder_serves_fit_add_and_the_audit(taught, tmp_path):
    files = taught.result.config, taught.result.checkpoint
    write_pairs(tmp_path / "more", images="images/more{}.png", masks="masks/more{}.png")
    assert run("fit", taught.folder, "--add", tmp_path / "more", "--out", tmp_path / "fitted") == 0
    assert run("predict", *files, tmp_path / "more/images", "--out", tmp_path / "run") == 0
    assert run("pick", tmp_path / "run", "--count", 2, "--for", "audit", "--out", tmp_path / "drafts") == 0
    assert run("decide", tmp_path / "run", "--labels", tmp_path / "drafts", "--confirm", "--min-dice", 0.5) == 0


@pytest.mark.slow
@pytest.mark.onnx_export
@pytest.mark.exhaustive
def test_the_model_is_exported(taught, tmp_path):
    assert run("export", taught.result.config, taught.result.checkpoint, "--out", tmp_path / "model.onnx") == 0
