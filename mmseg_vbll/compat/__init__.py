"""Every workaround for mmseg, mmengine and mmcv-lite. Importing this makes mmseg importable."""

from mmseg_vbll.compat.environment import explaining_broken_installs
from mmseg_vbll.compat.extras import explain_absent_timm
from mmseg_vbll.compat.ops import import_mmseg

with explaining_broken_installs():
    import_mmseg()

# These import mmengine, which a broken install would fail in.
from mmseg_vbll.compat.quiet import hide_routine_warnings
from mmseg_vbll.compat.safe_loading import allow_log_history

allow_log_history()
explain_absent_timm()
hide_routine_warnings()
