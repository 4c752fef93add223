import ntpath
import random
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from mmseg_vbll.runs import names
from mmseg_vbll.runs.names import keep_earlier_names, output_names


@pytest.mark.parametrize(
    ("images", "folders", "expected"),
    [
        (["in/deep/a.png"], [], ["a"]),
        (["in/deep/a.png"], ["in"], ["deep/a"]),
        (["x/a.png", "y/a.png"], [], ["x/a", "y/a"]),
        (["a.jpg", "a.png", "b.v2.png"], [], ["a.jpg", "a.png", "b.v2"]),
        (["a.jpg", "A.png"], [], ["a.jpg", "A.png"]),
        (["a.jpg", "a.png", "a.jpg.png"], [], ["a.jpg", "a.png", "a.jpg.png"]),
        (["x/../y/a.png", "y/b.png"], [], ["a", "b"]),
    ],
)
def test_names(images, folders, expected):
    assert list(output_names(list(map(Path, images)), map(Path, folders)).values()) == expected


def test_different_files_never_share_a_name():
    rng = random.Random(0)
    for _ in range(200):
        images = {
            Path(rng.choice(["", "a", "b"]), "a" + "".join(rng.choices([".png", ".jpg"], k=rng.randint(1, 3))))
            for _ in range(8)
        }
        assert len(set(output_names(list(images)).values())) == len(images)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([r"C:\in\a.png", r"D:\in\a.png", r"\\nas\scans\a.png"], ["C/in/a", "D/in/a", "nas_scans/a"]),
        ([r"C:\in\a.png", r"c:\IN\deep\b.png"], ["a", "deep/b"]),
    ],
)
def test_windows_drives(images, expected, monkeypatch):
    monkeypatch.setattr(names, "os", SimpleNamespace(path=ntpath))
    monkeypatch.setattr(names, "Path", PureWindowsPath)
    assert list(output_names(list(map(PureWindowsPath, images))).values()) == expected


def test_a_new_image_never_takes_an_earlier_ones_name():
    old, new = Path("/in/x/a.png"), Path("/in/a.png")
    assert keep_earlier_names(output_names([new, old]), dict(a=str(old))) == {new: "a~2", old: "a"}
