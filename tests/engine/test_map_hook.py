import json
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny_config
from mmengine.runner import Runner
from PIL import Image

from mmseg_vbll.apis import pick, predict
from mmseg_vbll.errors import ConfigError


def test_a_test_run_writes_what_predict_writes(trained, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(data_root.parent)
    options = {
        "load_from": str(trained.checkpoint),
        "test_dataloader.batch_size": 2,
        "default_hooks.uncertainty": dict(probs=True, backend_images=2),
    }
    runner = Runner.from_cfg(tiny_config(Path(data_root.name), tmp_path, **options))
    runner.test()
    monkeypatch.chdir(tmp_path)
    hook_dir, predict_dir = tmp_path / runner.timestamp / "uncertainty/test", tmp_path / "predicted"
    predict(trained.config, trained.checkpoint, data_root / "test", predict_dir, probs=True)

    files = sorted(path.relative_to(hook_dir) for path in hook_dir.rglob("[!.]*.*"))
    assert len(files) == 3 * 6 + 5
    assert files == sorted(path.relative_to(predict_dir) for path in predict_dir.rglob("[!.]*.*"))
    from_hook, from_predict = (np.load(folder / "maps/2.npz") for folder in (hook_dir, predict_dir))
    assert "error_rate" in (hook_dir / "scores.csv").read_text(encoding="utf-8")
    for name in ("total", "aleatoric", "epistemic", "confidence", "probs"):
        np.testing.assert_allclose(from_hook[name], from_predict[name], atol=1e-4)

    assert len(pick(hook_dir, 2, "training", tmp_path / "drafts").names) == 2
    sent = sorted((tmp_path / runner.timestamp / "vis_data/vis_image").iterdir())
    assert [path.name for path in sent] == ["test_uncertainty_0_0.png", "test_uncertainty_1_0.png"]
    assert np.array_equal(Image.open(sent[0]), Image.open(hook_dir / "panels/0.png").convert("RGB"))


def test_each_validation_gets_a_folder_with_a_few_images(data_root, tmp_path):
    options = {
        "train_cfg.val_interval": 2,
        "default_hooks.uncertainty": dict(out_dir=str(tmp_path), val_images=1),
    }
    Runner.from_cfg(tiny_config(data_root, tmp_path, **options)).train()
    panels = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("val/*/panels/*"))
    assert panels == ["val/iter_2/panels/0.png", "val/iter_4/panels/0.png"]
    assert json.loads((tmp_path / "val/iter_4/run.json").read_text())["settings"]["step"] == 4


def test_a_model_without_maps_is_refused(data_root, tmp_path):
    cfg = tiny_config(data_root, tmp_path, None, custom_hooks=[dict(type="UncertaintyMapHook")])
    with pytest.raises(ConfigError, match="gives no entropy maps"):
        Runner.from_cfg(cfg).test()
