"""Encode the images and save the model in threads, while a user works on the page."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmseg_vbll.errors import VBLLError
from mmseg_vbll.log import logger
from mmseg_vbll.teaching.session import Session

# Saving takes seconds of a core, so it waits until the labels have not changed for this long.
_IDLE_SECONDS = 20


def _save_when_idle(session: Session, stopped: threading.Event) -> None:
    seen, tried = None, None
    while not stopped.wait(_IDLE_SECONDS):
        state = session.state()
        if state.revision == seen != tried and state.can_predict:
            tried = seen
            try:
                session.save()
            except (VBLLError, OSError) as error:
                logger.warning(f"The model is not saved, though the answers are: {error}")
        seen = state.revision


@contextmanager
def working_in_background(session: Session) -> Iterator[None]:
    """The encoder and the page's requests each get half of torch's threads, so that neither stalls the other."""
    stopped, torch_threads = threading.Event(), torch.get_num_threads()
    threads = [
        threading.Thread(target=session.encoder.encode_all),
        threading.Thread(target=_save_when_idle, args=(session, stopped)),
    ]
    torch.set_num_threads(max(torch_threads // 2, 1))
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopped.set()
        session.encoder.stop()
        for thread in threads:
            thread.join()
        torch.set_num_threads(torch_threads)
