"""The journal that `teach` keeps."""

import errno
import os

import numpy as np
import pytest

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import find_annotations
from mmseg_vbll.io.annotations.answers import CANT_TELL, Journal, Stroke, paint

SIZE = (30, 40)


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "taught")
    journal.set_images(tmp_path / "images")
    journal.set_class(0, "soil", (1, 2, 3))
    journal.set_class(1, "weed", (0, 200, 0))
    return journal


def _state(journal):
    return journal.images, journal.classes, journal.palette, journal.strokes


def _drawn(journal):
    (pair,) = find_annotations(journal.path.parent).pairs
    return pair.masks[0].draw(SIZE)


def test_a_click_labels_one_pixel_and_a_brush_its_disc(journal):
    journal.add(Stroke("a.png", SIZE, 0, [(39.9, 0.2)]))
    journal.add(Stroke("a.png", SIZE, 1, np.array([(10.5, 12.5), (20.5, 12.5)]), radius=4))
    drawn = _drawn(journal)
    assert np.argwhere(drawn == 0).tolist() == [[0, 39]]
    rows, columns = np.indices(SIZE)
    distance = np.hypot(rows - 12, columns - columns.clip(10, 20))
    assert (drawn[distance <= 3.5] == 1).all() and (drawn[distance > 5] != 1).all()


def test_a_brush_stops_at_its_box(journal):
    journal.add(Stroke("a.png", SIZE, 1, [(10, 10)], radius=9, box=(8, 9, 11, 14)))
    assert (_drawn(journal) == 1).sum() == (_drawn(journal)[8:11, 9:14] == 1).sum() == 15


def test_random_edits_read_back_the_same_and_a_window_is_part_of_the_whole(journal):
    random = np.random.default_rng(0)
    journal.add(Stroke("a.png", SIZE, 0, [(0, 0)]))
    for _ in range(40):
        points = random.uniform(8, 45, (random.integers(1, 4), 2))
        label = [0, 1, None, CANT_TELL][random.integers(4)]
        journal.add(last := Stroke("a.png", SIZE, label, points, random.integers(5)))
        if random.random() < 0.3:
            journal.undo(last.key)
    journal.set_class(1, "Thistle", (9, 9, 9))
    assert _state(Journal(journal.path.parent)) == _state(journal)
    strokes, whole = journal.by_image()["a.png"], _drawn(journal)
    for top, left in random.integers(0, 20, (20, 2)):
        assert np.array_equal(paint(strokes, top, left, 7, 9), whole[top : top + 7, left : left + 9])


def test_removing_a_class_renumbers_the_strokes(journal):
    journal.add(Stroke("a.png", SIZE, 1, [(1, 1)]))
    journal.add(Stroke("a.png", SIZE, CANT_TELL, [(1, 1)]))
    journal.remove_class(0)
    assert Journal(journal.path.parent).classes == ["weed"] and _drawn(journal)[1, 1] == 0
    with pytest.raises(DataError, match="no strokes"):
        journal.remove_class(0)


def test_a_torn_last_line_is_dropped_and_a_damaged_one_named(journal):
    journal.add(Stroke("a.png", SIZE, 0, [(1, 1)]))
    with journal.path.open("ab") as file:
        file.write(b'{"type":"stroke","ima')
    again = Journal(journal.path.parent)
    again.add(Stroke("a.png", SIZE, 1, [(2, 2)]))
    assert [stroke.label for stroke in Journal(journal.path.parent).strokes.values()] == [0, 1]
    journal.path.write_bytes(journal.path.read_bytes().replace(b'"weed"', b"weed"))
    with pytest.raises(DataError, match="Line 4 of"):
        Journal(journal.path.parent)


def test_a_journal_that_an_editor_saved_loses_nothing(journal):
    journal.add(Stroke("a.png", SIZE, 0, [(1, 1)]))
    journal.path.write_bytes(journal.path.read_text().rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    Journal(journal.path.parent).add(Stroke("a.png", SIZE, 1, [(2, 2)]))
    assert len(Journal(journal.path.parent).strokes) == 2


def test_a_refused_or_unsaved_answer_changes_nothing(journal, monkeypatch):
    before = journal.path.read_bytes()
    for change in (
        lambda: journal.set_class(2, " WEED", (0, 0, 0)),
        lambda: journal.set_class(3, "gap", (0, 0, 0)),
        lambda: journal.add(Stroke("a.png", SIZE, 2, [(1, 1)])),
        lambda: journal.add(Stroke("a.png", SIZE, 0, [(np.nan, 1)])),
        lambda: journal.add(Stroke("a.png", SIZE, 0, [])),
        lambda: journal.undo("no such key"),
    ):
        with pytest.raises(DataError):
            change()

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        journal.add(Stroke("a.png", SIZE, 0, [(1, 1)]))
    assert journal.path.read_bytes() == before and not journal.strokes


def test_a_newer_journal_is_refused(journal):
    journal.path.write_text(journal.path.read_text().replace('"format_version":1', '"format_version":2'))
    with pytest.raises(DataError, match="newer"):
        Journal(journal.path.parent)
