"""The package's logger and its progress bars, both on standard error. Hooks use their Runner's logger."""

import functools
import logging
import sys

from tqdm import tqdm


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("mmseg_vbll")
logger.addHandler(_AboveProgressBars())
logger.setLevel(logging.INFO)
logger.propagate = False

#: `disable=None` hides the bar where standard error is no terminal, since a log would get a line for each update.
progress_bar = functools.partial(tqdm, disable=None)
