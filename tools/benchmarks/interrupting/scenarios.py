"""Each command that writes, on tiny generated data in the current folder, with earlier work to lose."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

_NARROW = """
model["backbone"].update(embed_dims=8, num_layers=[1, 1, 1, 1])
model["decode_head"].update(in_channels=[8, 16, 40, 64], channels=16)
train_dataloader.update(num_workers=0, batch_size=2)
train_cfg.update(val_interval=2)
default_hooks["checkpoint"].update(interval=2, max_keep_ckpts=1)
default_hooks["uncertainty"].update(val_images=0)
"""
_MODEL = "tiny.py trained/iter_20.pth"
_PREDICT = f"predict {_MODEL} data/images --out run --write labels,maps,review"
_USE_FOLDER = "predict out/config.py out/model.pth data/images/0.png --out later --write labels --scale 1"


@dataclass(frozen=True)
class Scenario:
    """Commands are as typed after `mmseg-vbll`.

    Attributes:
        earlier: the commands that leave the work that could be lost.
        command: the one to interrupt.
        files: patterns for what it writes.
        later: a command that reads those files.
        together: whether they must be all old or all new. Otherwise each must be old or new, and the later
            command must refuse a mixture.
    """

    earlier: tuple[str, ...]
    command: str
    files: tuple[str, ...]
    later: str = ""
    together: bool = True


SCENARIOS = dict(
    init=Scenario(
        ("init data --out mine.py --backbone none --steps 5",),
        "init data --out mine.py --backbone none --steps 6 --overwrite",
        ("mine.py",),
        "check mine.py",
    ),
    # Checkpoints hold the time, so they are judged by loading: the later command resumes from the latest.
    train=Scenario(
        ("train tiny.py --work-dir out --cfg-options train_cfg.max_iters=2",),
        "train tiny.py --work-dir out --resume --cfg-options train_cfg.max_iters=4",
        (),
        "train tiny.py --work-dir out --resume --cfg-options train_cfg.max_iters=2",
    ),
    fit=Scenario(
        (
            "train other.py --work-dir other --cfg-options train_cfg.max_iters=1",
            "fit other.py other/iter_1.pth --out out",
        ),
        f"fit {_MODEL} --out out --overwrite",
        ("out/config.py", "out/model.pth"),
        _USE_FOLDER,
    ),
    convert=Scenario(
        ("convert source2 --out out",),
        "convert source3 --out out --overwrite",
        ("out/config.py", "out/model.pth"),
        _USE_FOLDER,
    ),
    predict=Scenario(
        (_PREDICT.replace("data/images", "data/images/0.png data/images/1.png"),),
        _PREDICT,
        ("run/labels/*.png", "run/review/*.jpg"),
        "pick run --count 1 --for training",
        together=False,
    ),
    pick=Scenario(
        (_PREDICT,),
        "pick run --count 4 --for audit --out out",
        ("out/**/*.png", "out/*.txt", "out/*.csv"),
        "init out --out later.py --backbone none",
    ),
    decide=Scenario(
        (_PREDICT, "decide run --labels audit --min-dice 0.01 --risk 0.4 --random-sample"),
        "decide run --labels audit --min-dice 0.99 --risk 0.5 --random-sample",
        ("run/scores.csv", "run/rule.json", "run/areas.csv", "run/decisions.js"),
        f"predict {_MODEL} data/images/0.png --out later --write labels --rule run/rule.json",
    ),
    export=Scenario((), f"export {_MODEL} --out model.onnx --overwrite", ("model.onnx",)),
    demo=Scenario(
        ("demo --out out --steps 1",), "demo --out out --steps 2", ("out/config.py", "out/model.pth"), _USE_FOLDER
    ),
)


def write_data() -> None:
    generator, colours = np.random.default_rng(0), np.array([[30, 30, 30], [220, 60, 60]], np.uint8)
    for index in range(10):
        mask = (generator.random((6, 8)) < 0.3).astype(np.uint8).repeat(8, 0).repeat(8, 1)
        files = {"data/images": colours[mask], "data/masks": mask} | ({"audit": mask} if index < 6 else {})
        for folder, values in files.items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(f"{folder}/{index}.png")


def narrow_configs() -> None:
    """Shrink the network of `tiny.py`, and write `other.py` with another head."""
    text = Path("tiny.py").read_text() + _NARROW
    Path("tiny.py").write_text(text)
    Path("other.py").write_text(text + 'model["decode_head"].update(channels=8)\n')


def write_segformers() -> None:
    import transformers

    for classes in (2, 3):
        size = dict(hidden_sizes=[8, 16, 40, 64], depths=[1, 1, 1, 1], decoder_hidden_size=16)
        network = transformers.SegformerForSemanticSegmentation(
            transformers.SegformerConfig(num_labels=classes, **size)
        )
        network.save_pretrained(f"source{classes}")
        Path(f"source{classes}/preprocessor_config.json").write_text('{"size": 64}')
