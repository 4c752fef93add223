"""The memory and the processor time of `teach` on 200 and on 2,000 images, with no page.

The folders are filled with links to the given images, so that the network runs only once for each of those.
"""

import argparse
import functools
import itertools
import resource
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from mmseg_vbll.apis.initialisation.teaching_config import find_masks
from mmseg_vbll.apis.teaching.command import open_session
from mmseg_vbll.teaching.simulation import MaskReader, answer_questions, click_first

_ANSWERS, _TIMED = 400, 30


def _link(source: Path, folder: Path, count: int) -> list[Path]:
    folder.mkdir(parents=True)
    for number, file in zip(range(count), itertools.cycle(sorted(source.iterdir()))):
        (folder / f"{number:04}{file.suffix}").symlink_to(file.resolve())
    return sorted(folder.iterdir())


def _milliseconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return 1000 * (time.process_time() - start)


def _measure(images: Path, masks: Path, work: Path, count: int) -> list[str]:
    files, random = _link(images, work / "images", count), np.random.default_rng(0)
    _link(masks, work / "masks", count)
    spec, mask_of = find_masks(files, work / "masks")
    with open_session(work / "images", files, work / "taught", seed=0) as session:
        session.encoder.encode_all()
        reader, questions, redraws = MaskReader(session, spec, mask_of), [], []
        click_first(session, reader, random)
        answer_questions(session, reader.answer, _ANSWERS - 2 * _TIMED)
        for _ in range(_TIMED):
            question = session.next_question()
            assert question is not None
            session.answer(secrets.token_hex(8), question.id, reader.answer(question))
            questions.append(_milliseconds(session.next_question))
            label = next(label for label in reader.labels if reader.click(question.image, label, random))
            point = reader.click(question.image, label, random)
            assert point is not None
            session.paint(secrets.token_hex(8), question.image, label, [point], 2)
            redraws.append(_milliseconds(functools.partial(session.layers, question.image)))
        session.save()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{count:,}", f"{peak:.2f}", f"{np.median(redraws):.0f}", f"{np.median(questions):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path, help="one for each image, under its name")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/teach_large_folder"), help="a new folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Images | Peak memory, GiB | Redraw, ms | Next question, ms |\n|---|---|---|---|")
    for count in (200, 2000):
        cells = _measure(options.images, options.masks, options.work.resolve() / str(count), count)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
