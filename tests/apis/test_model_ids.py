"""Which changes make a model another one for a rule. The hashes here are those that version 0.1.0 stored."""

import json

import numpy as np
import pytest
import tifffile
import torch
from mmengine import Config
from mmseg.registry import MODELS

from mmseg_vbll.apis import predict
from mmseg_vbll.errors import DataError

OLD_ID = "f32da490b0234bd028e9f0f40a45e68bd25ae4cea468f26ed2f12a03c70a9737"
OLD_FINGERPRINT = "4792c3cbf9d970fa5a0a88fa267cbceb4181fee176c8bb68d87fdbbff24bae81"
#: With `picture_bands=[4, 3, 2]`.
OLD_ID_WITH_PICTURE = "387bebee9e66aa277776ff82d5677a6b81a98e20721014412926435e29d2a0f6"
RENAMED = dict(classes=["earth", "maize"], palette=[[9, 9, 9], [255, 200, 0]])


@pytest.fixture
def run(tmp_path):
    """Predicts with a model whose weights are all 1, and returns its run.json."""
    backbone = dict(type="ResNet", depth=18, in_channels=4, stem_channels=4, base_channels=4, num_stages=1)
    backbone |= dict(out_indices=(0,), strides=(1,), dilations=(1,))
    head = dict(type="FCNHead", in_channels=4, in_index=0, channels=4, num_classes=2)
    model = dict(type="EncoderDecoder", data_preprocessor=dict(type="SegDataPreProcessor"), backbone=backbone)
    model |= dict(decode_head=head, test_cfg=dict(mode="whole"))
    weights = {name: torch.ones_like(values) for name, values in MODELS.build(model).state_dict().items()}
    meta = dict(dataset_meta=dict(classes=["soil", "crop"], palette=[[0, 0, 0], [0, 255, 0]]))
    torch.save(dict(state_dict=weights, meta=meta), tmp_path / "model.pth")
    image = np.random.default_rng(0).integers(0, 200, (40, 40, 4), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", image, photometric="minisblack", planarconfig="contig")

    def run(folder, metainfo=None, loader=None, **options):
        steps = [
            dict(type="LoadScaledImage", mean=[100] * 4, std=[50] * 4, **loader or {}),
            dict(type="PackSegInputs"),
        ]
        dataset = dict(test_dataloader=dict(dataset=dict(type="BaseSegDataset", metainfo=metainfo)))
        Config(dict(model=model, test_pipeline=steps, **dataset if metainfo else {})).dump(tmp_path / "config.py")
        files = (tmp_path / name for name in ("config.py", "model.pth", "a.tif", folder))
        assert predict(*files, outputs=["labels"], **options).images == 1
        return json.loads((tmp_path / folder / "run.json").read_text())

    return run


def rule_for(model, folder):
    about = dict(format="mmseg-vbll-rule", format_version=1, model=model, checkpoint="model.pth", warnings=[])
    (folder / "rule.json").write_text(json.dumps(about | dict(min_dice=0.5, risk=0.1, audited=50, threshold=0.7)))
    return folder / "rule.json"


def test_names_colours_and_picture_bands_leave_the_model_the_same(run, tmp_path):
    rule = rule_for(run("first")["model"], tmp_path)
    run("renamed", RENAMED, rule=rule, picture_bands=[4, 3, 2])
    run("configured", loader=dict(picture_bands=[2, 3, 4]), rule=rule)
    for options in (dict(scale=0.5), dict(bands=[4, 3, 2, 1])):
        with pytest.raises(DataError, match="another model or other settings"):
            run("refused", rule=rule, **options)


def test_stored_rules_and_runs_still_match(run, tmp_path):
    stored = run("stored")
    (tmp_path / "stored/run.json").write_text(json.dumps(stored | dict(model=OLD_ID, fingerprint=OLD_FINGERPRINT)))
    written = (tmp_path / "stored/labels/a.png").stat().st_ino
    assert run("stored")["model"] == OLD_ID and (tmp_path / "stored/labels/a.png").stat().st_ino == written
    with pytest.raises(DataError, match="of another model or other settings"):
        run("stored", bands=[4, 3, 2, 1])
    run("renamed", RENAMED, rule=rule_for(OLD_ID, tmp_path), picture_bands=[4, 3, 2])
    with pytest.raises(DataError, match="another model or other settings"):
        run("refused", rule=tmp_path / "rule.json", scale=0.5)
    run("pictured", picture_bands=[4, 3, 2])
    run("plain", rule=rule_for(OLD_ID_WITH_PICTURE, tmp_path / "pictured"))
