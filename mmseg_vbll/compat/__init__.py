"""Workarounds for mmseg, mmengine and mmcv-lite. Importing this makes mmseg importable.

The import makes three lasting changes to the process, which docs/install.md lists for users: torch's safe loader
accepts mmengine's checkpoints; without timm, TIMMBackbone says what to install; and without compiled mmcv, a
pickled mmseg dataset imports this package first.
"""

from mmseg_vbll.compat.environment import explaining_broken_installs
from mmseg_vbll.compat.extras import explain_absent_timm
from mmseg_vbll.compat.ops import import_mmseg

with explaining_broken_installs():
    import_mmseg()

# These import mmengine, which fails in a broken install.
from mmseg_vbll.compat.quiet import hide_routine_warnings as hide_routine_warnings
from mmseg_vbll.compat.safe_loading import allow_log_history

allow_log_history()
explain_absent_timm()
