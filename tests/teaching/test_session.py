"""A session's labels, questions and accuracy, and what outlasts it."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from folder_helpers import write_pairs
from helpers import save_image
from teaching_helpers import click_classes, tiny_session

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.answers import Journal, paint
from mmseg_vbll.teaching import accuracy, asking, examples, images
from mmseg_vbll.teaching.asking import Asker


@pytest.fixture
def masks(tmp_path):
    return list(write_pairs(tmp_path).values())


@pytest.fixture
def session(tmp_path, tiny_dinov2, masks):
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        click_classes(session, masks[0])
        yield session


@pytest.fixture
def only_checks(monkeypatch):
    monkeypatch.setattr(asking, "CHECK_EVERY", 1)
    monkeypatch.setattr(accuracy, "LEAST_CHECKS", 2)


def label_at(labels, question):
    return int(labels[int(question.y), int(question.x)])


def test_strokes_teach_and_the_eraser_and_undo_take_them_back(session, masks):
    before = session.layers(1, ["epistemic", "unknown"])
    assert (before.labels == masks[1]).mean() > 0.7
    assert all(plane.shape == (32, 48) and np.ptp(plane) > 50 for plane in before.maps.values())
    label = session.add_class("new")
    assert label not in session.layers(1).labels
    session.paint("wide", 1, label, [(5, 16), (43, 16)], 6)
    assert (session.layers(1).labels[12:20, 5:43] == label).mean() > 0.5
    session.paint("eraser", 1, None, [(5, 16), (43, 16)], 7)
    assert (session.layers(1).labels == before.labels).mean() > 0.98
    session.undo("eraser")
    assert label in session.layers(1).labels and [mark.key for mark in session.marks(1)] == ["wide"]


def test_a_stroke_is_worth_the_root_of_its_patches_however_few_pixels_are_kept(session, monkeypatch):
    session.paint("all", 1, 0, [(24, 16)], 40)
    for most in (4096, 12):
        monkeypatch.setattr(examples, "_PIXELS", most)
        session.rename_class(0, f"a{most}")
        kept, patches = session.knowledge().examples, session.encoder.features(1).levels[1][0, 0].numel()
        assert len(kept.labels) <= most and float(kept.weights.sum()) == pytest.approx(9 + patches**0.5)


def test_a_second_run_is_refused_and_a_later_one_goes_on(tmp_path, tiny_dinov2, masks):
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        assert session.layers(0) is None and session.next_question() is None
        click_classes(session, masks[0])
        session.answer("answer", session.next_question().id, 1)
        session.paint("undone", 2, 0, [(3, 3)], 2)
        session.undo("undone")
        marks = [session.marks(image) for image in range(4)]
        with pytest.raises(DataError, match="Another run"), tiny_session(tmp_path, tiny_dinov2.folder):
            pass
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        session.paint("undone", 2, 0, [(3, 3)], 2)
        session.answer("answer", 0, 1)
        assert [session.marks(image) for image in range(4)] == marks and session.state().answers == 1
        assert (session.layers(0).labels == masks[0]).mean() > 0.7


def test_a_failed_write_changes_nothing(session, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    question, before = session.next_question(), session.state()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        session.answer("key", question.id, 0)
    assert session.state() == before and session.next_question() == question
    session.answer("key", question.id, 0)
    assert len(Journal(session.folder).strokes) == before.strokes + 1


def test_bad_requests_are_refused(session):
    before = session.state()
    for call, *arguments in [
        (session.paint, "k", -1, 0, [(1, 1)], 1),
        (session.paint, "k", 0, -1, [(1, 1)], 1),
        (session.paint, "k", 0, 0, [(1, float("nan"))], 1),
        (session.paint, "k", 0, 0, [(1, 1), (2,)], 1),
        (session.paint, "k", 0, 0, [(1, 1)], float("nan")),
        (session.paint, "", 0, 0, [(1, 1)], 1),
        (session.answer, "k", 5, 0),
        (session.undo, "k"),
        (session.add_class, " "),
        (session.rename_class, 0, "B"),
        (session.remove_class, 0),
        (session.layers, 0, ["total"]),
    ]:
        with pytest.raises(DataError):
            call(*arguments)
    assert session.state() == before and session.add_class(" A") == 0


def test_threads_lose_no_answer(session):
    def work(thread):
        for step in range(5):
            session.paint(f"p{thread}{step}", thread, step % 3, [(4 + step, 9)], 1)
            session.answer(f"a{thread}{step}", session.next_question().id, step % 3)
            session.layers(thread, ["unknown"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    journal = Journal(session.folder)
    checks = [stroke.notes["check"] for stroke in journal.strokes.values() if "check" in stroke.notes]
    assert len(journal.strokes) == 9 + 40 and len(checks) == len(set(checks))


def test_a_check_is_scored_once_on_the_prediction_from_before_it_was_shown(session, only_checks):
    def counts():
        estimate = session.state().accuracy
        return estimate and (round(estimate.value * estimate.count), estimate.count, estimate.skipped)

    asked = []
    for index in range(2):
        asked.append(question := session.next_question())
        guess = label_at(session.layers(question.image).labels, question)
        assert counts() is None
        session.answer(f"right{index}", question.id, guess)
    assert counts() == (2, 2, 0)

    # Painting the answer first does not make the model right.
    question = session.next_question()
    other = (label_at(session.layers(question.image).labels, question) + 1) % 3
    for index in range(10):
        session.paint(f"hint{index}", question.image, other, [(question.x, question.y)], 2)
    assert label_at(session.layers(question.image).labels, question) == other
    session.answer("wrong", question.id, other)
    session.answer("second tab", question.id, other)
    assert counts() == (2, 3, 0)

    # Undo draws no other pixel in its place.
    waiting = session.next_question()
    session.undo("wrong")
    assert counts() == (2, 2, 1) and session.next_question() == question
    session.answer("again", question.id, other)
    assert counts() == (2, 3, 0) and session.next_question() == waiting
    session.answer("skip", waiting.id, None)
    assert counts() == (2, 3, 1) and "cannot tell" in session.state().accuracy_note


def test_checks_fall_evenly_on_pixels_with_data_encoded_or_not(tmp_path, tiny_dinov2, only_checks):
    random = np.random.default_rng(0)
    for name, width in dict(a=32, b=64, c=64).items():
        values = random.integers(1, 255, (32, width, 3), np.uint8)
        values[:, 32:] *= name != "c"
        save_image(values, tmp_path / f"images/{name}.png")
    with tiny_session(tmp_path, tiny_dinov2.folder, no_data=0) as session:
        click_classes(session, np.arange(32 * 32).reshape(32, 32) % 3)
        knowledge, asker = session.knowledge(), Asker(session.encoder, 0)
        assert session.encoder.encoded.tolist() == [True, False, False]
        places = np.array([asker.ask(knowledge, 1, ()).place for _ in range(400)])
        assert np.bincount(places[:, 0]) / 400 == pytest.approx([0.25, 0.5, 0.25], abs=0.06)
        assert places[places[:, 0] == 2, 2].max() < 32 and (session.layers(2).labels[:, 32:] == 255).all()


def test_unreadable_images_are_listed_and_skipped(tmp_path, tiny_dinov2, masks):
    whole = (tmp_path / "images/n1.png").read_bytes()
    (tmp_path / "images/n1.png").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "images/text.png").write_text("no image")
    save_image(np.zeros((3, 3, 3), np.uint8), tmp_path / "images/tiny.png")
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        session.encoder.encode_all()
        state = session.state()
        assert {file.name for file in state.unreadable} == {"n1.png", "text.png", "tiny.png"}
        assert state.encoded == state.total == 3
        click_classes(session, masks[0])
        for index in range(10):
            question = session.next_question()
            assert session.images()[question.image].name != "n1.png"
            session.answer(str(index), question.id, 0)


def test_a_scene_of_many_bands_is_taught_in_parts(tmp_path, tiny_dinov2, monkeypatch):
    monkeypatch.setattr("mmseg_vbll.inference.model._LARGE_PIXELS", 2**12)
    monkeypatch.setattr("mmseg_vbll.models.backbones.frozen._WINDOW", 10)
    monkeypatch.setattr(images, "_PICTURE_SIDE", 35)
    bands = np.random.default_rng(0).normal(1000, 20, (70, 140, 5)).astype(np.uint16)
    # Only a band that the picture does not show tells the classes apart.
    bands[35:, :, 4] += 500
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images/scene.tif", bands, photometric="minisblack", planarconfig="contig")
    with tiny_session(tmp_path, tiny_dinov2.folder) as session:
        assert [image.name for image in session.images()] == [f"scene.tif [row 1, column {n}]" for n in (1, 2)]
        assert session.picture(1).shape == (35, 35, 3)
        for label, y in enumerate((8, 27)):
            session.paint(str(label), 1, session.add_class("ab"[label]), [(-10, y), (30, y)], 6)
        assert session.marks(1)[0].points == [(-10, 8), (30, 8)] and session.marks(0) == []
        assert (session.layers(0).labels == (np.arange(70) >= 35)[:, None]).mean() > 0.75
    labels = paint(Journal(tmp_path / "taught").strokes.values(), 0, 0, 70, 140)
    assert (labels[:, :70] == 255).all() and labels[54, 70:130].tolist() == [1] * 60
