import json

import numpy as np
import pytest
import torch
from mmengine import Config
from mmseg.registry import DATASETS
from PIL import Image

from mmseg_vbll.apis import predict
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.config_masks import mask_spec_of

RAW_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
TWO = dict(type="FolderSegDataset", metainfo=dict(classes=["a", "b"]))


def mask_format(dataset, classes):
    return mask_spec_of(Config(dict(test_dataloader=dict(dataset=dataset))), dict(classes=range(classes)), {})


@pytest.mark.parametrize(
    ("dataset", "values"),
    [
        (dict(type="LoveDADataset"), [1, 2, 3, 4, 5, 6, 7]),
        (dict(type="CityscapesDataset"), RAW_IDS),
        (dict(type="CityscapesLabelIdsDataset"), RAW_IDS),
        (dict(TWO, mask_values=[0, "rest"], void_values=[]), [0, 255]),
        (dict(TWO, mask_values=[(9, 9, 9), (1, 2, 3)]), [[9, 9, 9], [1, 2, 3]]),
    ],
)
def test_each_class_has_its_value_in_the_masks(dataset, values):
    assert mask_format(dataset, len(values)).class_values(len(values)) == values


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (dict(type="LoadAnnotations", reduce_zero_label=True), "Set it on the dataset"),
        (dict(type="LoadBiomedicalAnnotation"), "Use LoadAnnotations"),
    ],
)
def test_a_mask_loader_that_would_give_other_labels_is_refused(step, cause):
    with pytest.raises(ConfigError, match=cause):
        mask_format(dict(TWO, pipeline=[step]), 2)


def test_our_dataset_does_not_drop_an_option_of_load_annotations():
    settings = dict(TWO, lazy_init=True, pipeline=[dict(type="LoadAnnotations", reduce_zero_label=True)])
    assert DATASETS.build(dict(settings, reduce_zero_label=True)).spec.encoding.labels[1] == 0
    with pytest.raises(ConfigError, match="Set it on the dataset"):
        DATASETS.build(settings)


def test_labels_are_saved_as_indices_or_mask_values_and_run_json_says_which(trained, data_root, tmp_path):
    cfg = Config.fromfile(trained.config)
    cfg.test_dataloader.dataset.update(reduce_zero_label=True, void_values=[0])
    cfg.dump(tmp_path / "config.py")
    # As a checkpoint from elsewhere, it does not record its masks' values.
    checkpoint = torch.load(trained.checkpoint, weights_only=True)
    checkpoint["meta"] = dict(dataset_meta=checkpoint["meta"]["dataset_meta"])
    torch.save(checkpoint, tmp_path / "model.pth")

    def saved(**options):
        image = data_root / "test/0.png"
        predict(tmp_path / "config.py", tmp_path / "model.pth", image, tmp_path, outputs=["labels"], **options)
        values = json.loads((tmp_path / "run.json").read_text())["label_values"]
        return np.asarray(Image.open(tmp_path / "labels/0.png")), values

    indices, values = saved()
    assert values == list(range(11))
    with pytest.raises(DataError, match="other settings"):
        saved(mask_values=True)
    labels, values = saved(mask_values=True, overwrite=True)
    assert values == list(range(1, 12)) and np.array_equal(labels, indices + 1)
