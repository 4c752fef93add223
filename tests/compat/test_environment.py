import logging
import subprocess
import sys
import warnings

import pytest
from helpers import REPO
from mmengine.logging import MMLogger
from mmseg.evaluation import IoUMetric
from mmseg.models.backbones import timm_backbone
from mmseg.registry import MODELS

from mmseg_vbll.compat.host import explain_absent_timm, explaining_broken_installs
from mmseg_vbll.compat.quiet import hide_routine_warnings
from mmseg_vbll.errors import InstallError


def install(folder, name, version):
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def test_two_builds_of_mmcv_get_the_command_that_keeps_the_users_own(tmp_path, monkeypatch):
    install(tmp_path, "mmcv", "2.0.1")
    monkeypatch.syspath_prepend(tmp_path)
    command = "pip uninstall -y mmcv mmcv-lite && pip install mmcv==2.0.1"
    with pytest.warns(UserWarning, match=command), explaining_broken_installs():
        pass
    with pytest.raises(InstallError, match=command), explaining_broken_installs():
        raise ImportError("cannot import name 'something' from 'mmcv.utils'")


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("__version__ = '2.2.0'", "pip uninstall -y mmcv-lite && pip install 'mmcv-lite>=2.1,<2.2'"),
        ("raise ImportError('libGL.so.1: cannot open shared object file')", "apt-get install libgl1"),
    ],
)
def test_the_import_ends_with_the_fix(tmp_path, source, fix):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "__init__.py").write_text(source)
    script = f"import sys; sys.path[:0] = {[str(tmp_path), str(REPO)]}; import mmseg_vbll"
    result = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True)
    assert fix in result.stderr.splitlines()[-1]


def test_an_error_of_another_kind_stays_as_it_is():
    with pytest.raises(RuntimeError, match=r"^something else$"), explaining_broken_installs():
        raise RuntimeError("something else")


def test_a_timm_backbone_without_timm_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr(timm_backbone, "timm", None)
    explain_absent_timm()
    with pytest.raises(InstallError, match=r"resnet18 needs timm.* pip install timm"):
        MODELS.build(dict(type="TIMMBackbone", model_name="resnet18"))


def test_only_the_routine_warnings_are_hidden_and_only_inside_the_block(capsys, monkeypatch):
    def shown():
        logger = MMLogger("quiet")
        monkeypatch.setattr(MMLogger, "get_current_instance", lambda: logger)
        caught.clear()
        MODELS.build(dict(type="FCNHead", in_channels=4, channels=4, num_classes=2, out_channels=1))
        IoUMetric()
        logger.log(logging.WARNING, "The model and loaded state dict do not match exactly")
        lines = [line.rpartition(" - ")[2] for line in capsys.readouterr().out.splitlines()]
        return [text[:9] for text in (*(str(warning.message) for warning in caught), *lines)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        with hide_routine_warnings():
            assert shown() == ["threshold", "The model"]
        assert shown() == ["threshold", "``build_l", "Default `", "The prefi", "The model"]
