"""Import mmseg, with the workarounds that last for the whole process. docs/install.md lists them for users."""

from mmseg_vbll.compat.environment import explaining_broken_installs
from mmseg_vbll.compat.extras import explain_absent_timm
from mmseg_vbll.compat.ops import import_mmseg


def import_host() -> None:
    with explaining_broken_installs():
        import_mmseg()
    # This imports mmengine, which fails in a broken install.
    from mmseg_vbll.compat.safe_loading import allow_log_history

    allow_log_history()
    explain_absent_timm()
