"""Progress bars on standard error."""

import functools

from tqdm import tqdm

#: `disable=None` hides the bar where standard error is no terminal, since a log would get a line for each update.
progress_bar = functools.partial(tqdm, disable=None)
