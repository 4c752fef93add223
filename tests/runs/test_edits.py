"""What a user changes in a run's folder outlives a rerun."""

import csv
import shutil

import numpy as np
import pytest
from helpers import save_image, table_of
from run_helpers import SIZE, made_up_run

NAMES = ["007", "a", "day/b"]


@pytest.fixture
def run(tmp_path):
    made_up_run(tmp_path, NAMES)
    return tmp_path / "run"


def edit(path, value):
    save_image(np.full(SIZE, value, np.uint8), path)
    return path.read_bytes()


def kept(run):
    files = (path for path in (run / "your_edits").rglob("*") if path.is_file())
    return {path.relative_to(run / "your_edits").as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("without_records", [False, True])
def test_an_edited_label_alone_is_kept_and_no_copy_is_replaced(without_records, run, capsys):
    expected = {}
    for value, copy in enumerate(["labels/day/b.png", "2/labels/day/b.png"]):
        expected[copy] = edit(run / "labels/day/b.png", value)
        if without_records:
            shutil.rmtree(run / "records")
        made_up_run(run.parent, NAMES, overwrite=True)
        assert kept(run) == expected and copy in capsys.readouterr().err


def test_a_rerun_with_no_edits_keeps_nothing(run):
    made_up_run(run.parent, NAMES, seed=1, overwrite=True)
    assert not (run / "your_edits").exists()


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_notes_stay_with_their_images(delimiter, run):
    rows = [row | dict(note=f"ask, about {name}") for name, row in reversed(table_of(run).items())]
    with (run / "scores.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    for seed in (1, 2):
        made_up_run(run.parent, [*NAMES, "new"], seed=seed, overwrite=True)
        notes = {name: row["note"] for name, row in table_of(run).items()}
        assert notes == {row["name"]: row["note"] for row in rows} | dict(new="")
