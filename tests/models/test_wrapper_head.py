import pickle

import pytest
import torch
from helpers import STOCK_HEADS, tiny_config
from mmengine.runner import Runner
from mmseg.models.decode_heads import DAHead
from mmseg.registry import MODELS

from mmseg_vbll.errors import ConfigError


@MODELS.register_module(force=True)
class PositionOnlyHead(DAHead):
    """Returns the output of its conv_seg first, but predicts with another."""

    def predict(self, inputs, batch_img_metas, test_cfg):
        return self.predict_by_feat(self.forward(inputs)[1], batch_img_metas)


def levels():
    return [torch.randn(2, width, 16 >> index, 16 >> index) for index, width in enumerate((8, 16, 40, 64))]


@pytest.mark.parametrize(("name", "variant"), list(zip(STOCK_HEADS, ("vbll", "t-vbll", "het-vbll"), strict=True)))
def test_a_wrapped_head_trains_in_full_and_its_mean_loads_into_the_stock_head(name, variant, data_root, tmp_path):
    head = dict(STOCK_HEADS[name], type="VBLLWrapperHead", head_type=name, variant=variant, _delete_=True)
    auxiliary = dict(STOCK_HEADS["FCNHead"], type="FCNHead")
    options = {"model.decode_head": head, "model.auxiliary_head": auxiliary, "default_hooks.checkpoint": None}
    runner = Runner.from_cfg(tiny_config(data_root, tmp_path, **options))
    ours = pickle.loads(pickle.dumps(runner.train().decode_head)).cpu().eval()
    heads = [*runner.model.decode_head.parameters(), *runner.model.auxiliary_head.parameters()]
    assert all(parameter in runner.optim_wrapper.optimizer.state for parameter in heads)
    assert runner.message_hub.get_scalar("val/novelty.error_AUROC").current() > 0

    stock, inputs = MODELS.build(dict(STOCK_HEADS[name], type=name)).eval(), levels()
    assert not stock.load_state_dict(ours.state_dict(), strict=False).missing_keys
    assert torch.equal(ours(inputs), stock(inputs))


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (dict(head_type="Nothing"), "not a stock decode head"),
        (dict(head_type="IterativeDecodeHead"), "use VBLLAddedLayerHead"),
        (dict(head_type="OCRHead", ocr_channels=4), "given 0 earlier_stages"),
        (
            dict(head_type="SegmenterMaskTransformerHead", num_layers=1, num_heads=1, embed_dims=8),
            "no 1×1 conv_seg",
        ),
        (dict(head_type="FCNHead", earlier_stages=[dict(type="FCNHead")]), "given 1 earlier_stages"),
        (dict(head_type="PositionOnlyHead", pam_channels=4), "is not that of its conv_seg"),
    ],
)
def test_other_heads_are_refused(head, message):
    with pytest.raises(ConfigError, match=message):
        MODELS.build(dict(type="VBLLWrapperHead", in_channels=64, channels=8, num_classes=3, **head))(levels())
