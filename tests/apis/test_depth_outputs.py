import json

import numpy as np
import pytest
from depth_helpers import SIZE, tiny_depth_config, write_depth_scenes
from helpers import table_of
from mmengine.runner import Runner

from mmseg_vbll.apis import Inferencer, predict
from mmseg_vbll.errors import ConfigError


def test_the_hook_and_predict_export_the_same_depth_maps(tmp_path):
    write_depth_scenes(tmp_path / "data")
    hook = dict(type="UncertaintyMapHook", out_dir=str(tmp_path), val_images=1)
    cfg = tiny_depth_config(tmp_path / "data", tmp_path, **{"default_hooks.uncertainty": hook})
    cfg.dump(tmp_path / "config.py")
    Runner.from_cfg(cfg).train()
    model, images = (tmp_path / "config.py", tmp_path / "iter_4.pth"), tmp_path / "data/images/test"
    predict(*model, images, tmp_path / "out")

    from_call = Inferencer(*model)(images / "room_0000.png")
    assert {name: values.shape for name, values in from_call.items()} == dict.fromkeys(
        ["depth", "aleatoric_std", "epistemic_std"], SIZE
    )
    # The width is in checkpoints alone, so a validation during training gives the raw maps.
    cfg.model.raw_posterior = True
    cfg.dump(tmp_path / "raw.py")
    raw = Inferencer(tmp_path / "raw.py", model[1])(images / "room_0000.png")
    for folder, expected in ((tmp_path / "val/iter_4", raw), (tmp_path / "out", from_call)):
        np.testing.assert_equal(dict(np.load(folder / "maps/room_0000.npz")), expected)
        assert json.loads((folder / "run.json").read_text())["raw_posterior"] == (expected is raw)
        assert json.loads((folder / "run.json").read_text())["classes"] == []
        assert (folder / "panels/room_0000.png").is_file() and not (folder / "labels").exists()
        assert float(table_of(folder)["room_0000"]["relative_std"]) > 0
    with pytest.raises(ConfigError, match="predicts depth"):
        predict(*model, images, tmp_path / "other", probs=True)
