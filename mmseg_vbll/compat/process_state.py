"""mmseg's scripts and mmengine's Runner change the process that they run in."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mmengine.logging import MMLogger


@contextmanager
def restore_process_state() -> Iterator[None]:
    """Restore the environment variables, `sys.argv` and mmengine's current logger after the block."""
    environment, argv, loggers = dict(os.environ), sys.argv, set(MMLogger._instance_dict)
    try:
        yield
    finally:
        sys.argv = argv
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        # The newest logger is the current one, so the run's log file and level would apply to all later messages.
        for name in MMLogger._instance_dict.keys() - loggers:
            for handler in MMLogger._instance_dict.pop(name).handlers:
                with suppress(OSError):  # On a full disk, this would hide the run's own error.
                    handler.close()
