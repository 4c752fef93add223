"""Every workaround for mmseg, mmengine and mmcv-lite. Importing this makes mmseg importable."""

from mmseg_vbll.compat.ops import import_mmseg
from mmseg_vbll.compat.safe_loading import allow_log_history

import_mmseg()
allow_log_history()
