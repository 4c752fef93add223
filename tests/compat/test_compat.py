import importlib.util
import pickle
import sys

import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmseg.models.losses import focal_loss

from mmseg_vbll.errors import ConfigError


@pytest.mark.skipif(importlib.util.find_spec("mmcv._ext") is not None, reason="mmcv is compiled")
def test_the_stand_in_is_gone_after_import_and_its_functions_say_what_to_install():
    assert "mmcv.ops" not in sys.modules
    with pytest.raises(ConfigError, match="pip uninstall mmcv-lite"):
        focal_loss._sigmoid_focal_loss()


def test_log_history_loads_safely(trained):
    checkpoint = torch.load(trained.checkpoint, weights_only=True)
    assert checkpoint["message_hub"]["log_scalars"]["train/loss"].mean() > 0


class AsksForAnotherAttribute:
    def __reduce__(self):
        return getattr, (HistoryBuffer, "update")


def test_the_allowed_getattr_reaches_only_the_statistics(tmp_path):
    torch.save(AsksForAnotherAttribute(), tmp_path / "other.pth")
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        torch.load(tmp_path / "other.pth", weights_only=True)
