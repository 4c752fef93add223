from pathlib import Path

import mmseg
import pytest
import torch
from helpers import REPO
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmseg.registry import MODELS

from mmseg_vbll.compat.revisions import HUB_REVISIONS

RECIPE = "segformer/segformer_mit-b0{}_8xb1-160k_cityscapes-1024x1024.py"
# What mmengine's Runner and the stock scripts read. A config's other names are only its local variables.
SETTINGS = """model train_dataloader val_dataloader test_dataloader train_cfg val_cfg test_cfg val_evaluator
test_evaluator optim_wrapper param_scheduler auto_scale_lr default_hooks custom_hooks custom_imports env_cfg
load_from resume log_processor log_level visualizer default_scope randomness find_unused_parameters
test_pipeline tta_pipeline tta_model"""
HEADS = {
    "vbll": dict(type="VBLLSegformerHead", prior_scale=1.0, wishart_scale=10.0),
    "t-vbll": dict(type="TVBLLSegformerHead", prior_scale=1.0, wishart_scale=10.0),
    "het-vbll": dict(type="HetVBLLSegformerHead", prior_scale=1.0, noise_prior_scale=0.01),
}


def differences(ours, theirs, path):
    """The dotted keys at which two settings differ."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = ours.keys() | theirs.keys()
        return {found for key in keys for found in differences(ours.get(key), theirs.get(key), f"{path}.{key}")}
    return set() if ours == theirs else {path}


@pytest.mark.parametrize("variant", HEADS)
def test_cityscapes_configs_are_the_stock_recipe_but_for_the_documented_keys(variant):
    ours = Config.fromfile(REPO / "configs" / RECIPE.format(f"-{variant}"))
    stock = Config.fromfile(Path(mmseg.__file__).parent / ".mim/configs" / RECIPE.format(""))
    found = {key for name in SETTINGS.split() for key in differences(ours.get(name), stock.get(name), name)}

    page = (REPO / "docs/models.md").read_text(encoding="utf-8")
    table = page.split("## Differences from mmseg's recipe")[1].split("\n#")[0]
    rows = [row.split("|")[1] for row in table.splitlines() if row.startswith("| `")]
    documented = {key for row in rows for key in row.split("`")[1::2]}
    other_prior = "wishart_scale" if variant == "het-vbll" else "noise_prior_scale"
    assert found == documented - {f"model.decode_head.{other_prior}"}
    assert HEADS[variant].items() <= ours.model.decode_head.to_dict().items()


def test_the_stock_cityscapes_config_has_the_published_model():
    ours, stock = (
        Config.fromfile(folder / RECIPE.format("")).model
        for folder in (REPO / "configs", Path(mmseg.__file__).parent / ".mim/configs")
    )
    # Both are the defaults.
    loss = "model.decode_head.loss_decode"
    assert differences(ours, stock, "model") == {f"{loss}.use_sigmoid", f"{loss}.loss_weight"}


@pytest.mark.parametrize("path", sorted(REPO.glob("configs/[!_]*/*.py")), ids=lambda path: path.stem)
def test_every_config_builds_a_model_that_predicts(path):
    cfg = Config.fromfile(path)
    assert cfg.randomness.seed == 0
    if cfg.model.backbone.type == "TIMMBackbone":
        source = f"timm/{cfg.model.backbone.model_name}"
        assert cfg.model.backbone.pretrained_cfg_overlay.hf_hub_id == f"{source}@{HUB_REVISIONS[source]}"
        pytest.importorskip("timm")
        cfg.model.backbone.pretrained = False
    model = revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
    with torch.no_grad():
        (sample,) = model.predict(torch.randn(1, 3, 40, 48))
    if path.parent.name == "depth":
        assert sample.pred_depth_map.data.shape == sample.epistemic_std.data.shape == (1, 40, 48)
        return
    assert sample.seg_logits.data.shape == (cfg.model.decode_head.num_classes, 40, 48)
    assert ("epistemic_entropy" in sample) == ("vbll" in path.stem)
