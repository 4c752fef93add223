"""Run the manual's commands and snippets as they are written, on tiny generated data.

test_docs.py parses the commands that need a download or a GPU. The snippets for ONNX, regression and
SegFormer's config are run beside the tests of those features.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from dinov2_helpers import short_fits
from export_helpers import yolo
from folder_helpers import write_pairs
from helpers import save_image, table_of
from manual_helpers import PAGES, section, shell_commands, snippets
from mmengine import Config
from mmseg.registry import MODELS
from object_helpers import rows_of

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.maps import MAPS

#: What stands for the manual's placeholders and counts. The model is that of "Train a network".
WORDS = {
    "CONFIG": "mine.py",
    "CHECKPOINT": "work_dirs/mine/iter_2.pth",
    "IMAGES": "DATA/images",
    "NEW_IMAGES": "DATA/images",
    "MASKS": "DATA/masks",
    "50": "3",
    "20": "2",
    "25": "2",
}


def follow(text, dinov2=None):
    """Run the `mmseg-vbll` and `mv` commands in a part of the manual. `dinov2` replaces the real network."""
    commands = [words for words in shell_commands(text) if words[0] in ("mmseg-vbll", "mv")]
    assert commands
    for program, *words in commands:
        words = [WORDS.get(word, word).replace("STEPS", "2") for word in words]
        if program == "mv":
            shutil.move(*words)
            continue
        if words[-1] == "dinov2-small":
            words[-1] = str(dinov2.folder)
        elif words[-1] == "--second-opinion":
            words.append(str(dinov2.folder))
        elif words[0] == "init":
            words += ["--backbone", "none", "--steps", "2"]
        elif words[0] == "predict":
            # Panels take most of a tiny run's time.
            words += ["--write", "labels,maps,review"]
        assert main(words) == 0, words


def run_snippets(text, **names):
    """Run the Python blocks in a part of the manual, and return the names that they define."""
    assert snippets(text)
    for snippet in snippets(text):
        exec(snippet, names)
    return names


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_pairs(folder / "DATA", count=5)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        follow(section("models.md", "Train a network"))
    return folder


@pytest.fixture
def workspace(model_folder, tmp_path, monkeypatch):
    """Work in a folder with labelled images in DATA, and a model that was trained on them."""
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_the_data_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_pairs(Path("cells"), values=(0, 1))
    yolo(Path("potholes"))
    yolo(Path("more_potholes"))
    rng = np.random.default_rng(0)
    Path("scenes/images").mkdir(parents=True)
    for name in "abc":
        bands = rng.integers(1, 4000, (32, 48, 8), np.uint16)
        tifffile.imwrite(f"scenes/images/{name}.tif", bands, photometric="minisblack", planarconfig="contig")
        save_image(rng.integers(0, 2, (32, 48), np.uint8), Path(f"scenes/masks/{name}.png"))
    follow(PAGES["data.md"])
    shown = PAGES["data.md"].split("--out cells.py\n")[1].split("```")[0].replace("iter_400", "iter_2")
    printed = capsys.readouterr().out
    assert [line for line in shown.splitlines() if line not in printed] == ["…"]


def test_the_outputs_and_decisions_pages(workspace):
    follow(PAGES["outputs.md"])
    assert "mistake_rank" in table_of(Path("errors"))["n0"]
    follow(PAGES["decisions.md"])
    assert [row["decision"] for row in table_of(Path("review")).values()].count("audited") == 3
    assert "decision" in table_of(Path("new"))["n0"]
    assert "to_label" in Path("mine.py").read_text("utf-8")


def test_the_objects_page(workspace):
    follow(PAGES["objects.md"])
    assert {"count_low", "count_high"} <= rows_of(Path("counted/counts.csv"))[0].keys()
    assert len(list(Path("windows/masks").glob("*.png"))) == 2


def test_the_snippets_that_predict(workspace):
    Path("demo").mkdir()
    shutil.copy(WORDS["CONFIG"], "demo/config.py")
    shutil.copy(WORDS["CHECKPOINT"], "demo/model.pth")
    write_pairs(Path("demo/data"), images="images/test/scene_000.png", count=1)
    apis.predict("demo/config.py", "demo/model.pth", "demo/data/images/test", "demo", outputs=["labels", "maps"])
    names = run_snippets(
        section("outputs.md", "Files") + section("python.md", "Python") + section("python.md", "With mmseg")
    )
    np.testing.assert_array_equal(names["maps"]["labels"], names["labels"])
    np.testing.assert_allclose(names["maps"]["total"], names["total"], atol=1e-4)
    np.testing.assert_allclose(names["entropy"], names["total"], atol=1e-4)

    (noise,) = (code for code in PAGES["python.md"].split("`") if code.startswith("head.distribution"))
    levels = names["segmentor"].extract_feat(torch.zeros(1, 3, 32, 32))
    assert eval(noise, dict(head=names["segmentor"].decode_head, levels=levels)).shape == (1, 3, 8, 8)


def test_the_snippet_that_adds_a_map(workspace):
    (scorer,) = (snippet for snippet in snippets(PAGES["architecture.md"]) if "class MarginScorer" in snippet)
    exec(scorer, {"__name__": "margin"})
    try:
        model = apis.Inferencer(WORDS["CONFIG"], WORDS["CHECKPOINT"], maps=["margin"])
        maps = model("DATA/images/n0.png", probs=True)
    finally:
        del MAPS["margin"], MODELS.module_dict["MarginScorer"]
    second, first = np.sort(maps["probs"], axis=0)[-2:]
    np.testing.assert_allclose(maps["margin"], first - second, atol=1e-5)


def test_the_audit_snippet():
    assert 0 < run_snippets(section("python.md", "Commands as functions"))["accepted"].mean() < 1


def test_the_layers_snippet():
    names = run_snippets(section("python.md", "The layers without mmseg"))
    assert names["layer"].mean.weight.grad is not None
    assert names["result"].epistemic.shape == (2, 32, 32)


def test_the_wrapper_head_snippet(tmp_path):
    (tmp_path / "config.py").write_text(*snippets(section("configuration.md", "Other decode heads")))
    settings = Config.fromfile(tmp_path / "config.py").model.decode_head
    assert hasattr(MODELS.build(dict(settings, channels=4)), "posterior")


@pytest.mark.slow
def test_the_surrogate_snippet():
    points = torch.rand(6, 2, dtype=torch.float64)
    data = dict(bounds=torch.tensor([[0, 0], [1, 1]]).double(), train_X=points, train_Y=points.sum(1, True))
    assert run_snippets(section("python.md", "Bayesian optimisation"), **data)["candidate"].shape == (1, 2)


@pytest.mark.slow
def test_the_readme(workspace, tiny_dinov2):
    with short_fits(decoder_steps=5):
        follow(section("README.md", "Use it"), tiny_dinov2)
    assert len(table_of(Path("review"))) == 5
    assert "SecondOpinionEncoderDecoder" in Path("fitted/config.py").read_text("utf-8")


@pytest.mark.slow
def test_fitting_resuming_and_scoring(workspace):
    follow(section("models.md", "Add uncertainty to a trained model"))
    follow(section("models.md", "Resuming"))
    assert Path("second_run/iter_2.pth").is_file()
    follow(section("configuration.md", "Metrics"))
    assert Path("plots/reliability.png").is_file()
