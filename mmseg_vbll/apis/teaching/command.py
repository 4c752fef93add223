"""Teach a model by clicks and strokes on a page, or by answers from existing masks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.apis.initialisation.teaching_config import find_masks
from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.apis.teaching.starting import (
    START,
    adopt_model,
    check_same_images,
    load_adopted,
    load_backbone,
    without_held_out,
)
from mmseg_vbll.compat.extras import require
from mmseg_vbll.errors import ConfigError, DataError, format_list, refuse
from mmseg_vbll.inference.model_folder import CHECKPOINT, CONFIG, ModelFolder
from mmseg_vbll.io.annotations.answers import Journal
from mmseg_vbll.io.annotations.class_names import name_key
from mmseg_vbll.labels import annotations_at
from mmseg_vbll.log import logger
from mmseg_vbll.teaching.asking import Asker
from mmseg_vbll.teaching.background import working_in_background
from mmseg_vbll.teaching.encoder import Encoder
from mmseg_vbll.teaching.examples import parts_under
from mmseg_vbll.teaching.images import Images
from mmseg_vbll.teaching.records import State, Unreadable
from mmseg_vbll.teaching.session import Session
from mmseg_vbll.teaching.simulation import FIRST_CLICKS, MaskReader, answer_questions, click_first


@dataclass(frozen=True)
class TeachResult:
    """What `teach` left in its folder.

    Attributes:
        config: the model's config. None if fewer than two classes have labels.
        checkpoint: its weights, or None likewise.
        state: the classes, the counts of labels, the accuracy and the unreadable files.
    """

    config: Path | None
    checkpoint: Path | None
    state: State


def _list_images(images: Path, masks: Path | None = None) -> tuple[Path, list[Path]]:
    """The folder and its images, without any masks among them."""
    images = Path(os.path.abspath(images))
    files = find_inputs([images]).images
    if masks and not annotations_at(masks):
        masks = Path(os.path.abspath(masks))
        files = [file for file in files if images.is_relative_to(masks) or not file.is_relative_to(masks)]
    return images if images.is_dir() else images.parent, files


def _warn_of_layout(images: Images, journal: Journal) -> None:
    if lost := {stroke.image for stroke in journal.strokes.values() if not parts_under(stroke, images)}:
        logger.warning(
            f"Labels on images that are gone or resized are kept, but not used: {format_list(sorted(lost))}."
        )
    if cut := sum(len(parts) > 1 for parts in images.parts_of.values()):
        logger.info(
            f"Large images ({cut:,} of {len(images.parts_of):,}) are shown in parts. If what you look for is "
            "hundreds of pixels across, start again with a --scale under 1: it is quicker, and no label is lost."
        )


@contextmanager
def open_session(
    root: Path,
    files: Sequence[Path],
    out_dir: Path,
    start_from: Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    **flags: Any,
) -> Iterator[Session]:
    """Lock `out_dir`, and begin or continue its session on `files`, which lie below the absolute `root`.

    `flags` say how to read the images. Nothing is encoded yet.
    """
    folder, flags = ModelFolder(out_dir, "teach"), {name: flags[name] for name in flags if flags[name] is not None}
    with folder.claim(overwrite=True):
        journal = Journal(out_dir)
        check_same_images(journal, root)
        if start_from:
            adopt_model(start_from, journal)
        has_base = (out_dir / START / CHECKPOINT).exists()
        model = (load_adopted if has_base else load_backbone)(out_dir, files, device, flags)
        with closing(Images(root, files, model)) as images:
            if not images.parts:
                refuse(list(images.unreadable.values()))
            journal.set_images(root)
            _warn_of_layout(images, journal)
            encoder = Encoder(images, model.model, has_base)
            # A session that goes on must not repeat its checks.
            seeds = None if seed is None else [seed, len(journal.strokes) + len(journal.undone)]
            yield Session(folder, journal, model, encoder, Asker(encoder, seeds))


def _add_classes(session: Session, names: Sequence[str]) -> None:
    """Add those that are missing. When the same command goes on, some may have been renamed on the page."""
    own = [name_key(entry.name) for entry in session.state().classes]
    if len(own) < len({*own[: session.encoder.widths.base], *map(name_key, names)}):
        for name in names:
            session.add_class(name)


def _check_classes_match(session: Session, names: Sequence[str], masks: Path) -> None:
    """A class that the masks call by another name would become a second one, and take the first's pixels."""
    own = [entry.name for entry in session.state().classes]
    ours, theirs = {*map(name_key, own)}, {*map(name_key, names)}
    if ours - theirs and theirs - ours:
        raise DataError(
            f"{masks} has the classes {format_list(names)}, and {session.folder} has {format_list(own)}. "
            "Give the masks' values those names, with --classes NAME=VALUE..."
        )


def _finish(session: Session) -> TeachResult:
    if not (session.state().saved or session.knowledge()):
        return TeachResult(None, None, session.state())
    session.save()
    return TeachResult(session.folder / CONFIG, session.folder / CHECKPOINT, session.state())


def _teach_from_masks(
    images: Path, masks: Path, count: int, mask_flags: dict[str, Any], settings: dict[str, Any]
) -> TeachResult:
    if not masks.exists():
        raise DataError(f"{masks} does not exist. Give --answers a folder of masks, or a labelling tool's export.")
    root, files = _list_images(images, masks)
    problems: dict[Path, str] = {}
    spec, mask_of = find_masks(files, masks, problems.__setitem__, **mask_flags)
    if count < (least := FIRST_CLICKS * len(spec.classes)):
        raise ConfigError(f"--count {count} is too few for {len(spec.classes)} classes. Give at least {least}.")
    for reason in problems.values():
        logger.warning(f"Skipped: {reason}")
    if unused := [file.name for file in files if file not in mask_of and file not in problems]:
        logger.warning(f"Left out, since they have no mask: {format_list(unused)}.")
    files = without_held_out(
        [file for file in files if file in mask_of], settings["out_dir"], settings["start_from"]
    )
    with open_session(root, files, **settings) as session:
        _check_classes_match(session, spec.classes, masks)
        session.encoder.encode_all()
        reader = MaskReader(session, spec, mask_of)
        click_first(session, reader, np.random.default_rng(settings["seed"]))
        answer_questions(session, reader.answer, count)
        result = _finish(session)
    skipped = [Unreadable(file.relative_to(root).as_posix(), reason) for file, reason in problems.items()]
    return replace(result, state=replace(result.state, unreadable=[*skipped, *result.state.unreadable]))


def teach(
    images: str | Path,
    out_dir: str | Path,
    *,
    classes: Sequence[str] = (),
    start_from: str | Path | None = None,
    port: int | None = None,
    on_ready: Callable[[str], None] = logger.info,
    answers: str | Path | None = None,
    count: int | None = None,
    seed: int | None = None,
    void: Sequence[object] | None = None,
    backbone: str | None = None,
    scale: float | None = None,
    value_range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    picture_bands: Sequence[int] | None = None,
    no_data: float | None = None,
    device: str | None = None,
) -> TeachResult:
    """Serve the page until it is stopped, or answer from masks. Then write `config.py` and `model.pth`.

    Args:
        images: a folder, or one file.
        out_dir: where the answers and the model are kept. A session there is continued.
        classes: names to begin with. With `answers`, they name the masks' values as for `init`.
        start_from: the folder of a few-image model, to correct it or to add a class.
        port: the page's. By default 8765, or any that is free.
        on_ready: gets the page's address once it can be opened.
        answers: masks or an export to answer from, with no page.
        count: with `answers`, how many clicks and answers to end with.
        seed: with `answers`, for the first clicks and the questions. By default 0.
        void: with `answers`, the masks' values that mean no label.
        backbone: a DINOv2's name or folder. By default the small one.
        scale: resize each side by this before the network.
        value_range: black and white in images of more than 8 bits.
        bands: the bands to read, counted from 1.
        picture_bands: the three that the page shows.
        no_data: the value that marks missing pixels.
        device: for the backbone. By default a GPU, if there is one.
    """
    classes = [classes] if isinstance(classes, str) else list(classes)
    settings: dict[str, Any] = dict(
        out_dir=Path(out_dir), start_from=start_from and Path(start_from), device=device
    )
    settings |= dict(backbone=backbone, scale=scale, value_range=value_range, no_data=no_data)
    settings |= dict(bands=bands, picture_bands=picture_bands)
    if answers is not None:
        if count is None or (seed or 0) < 0:
            raise ConfigError("--answers needs --count, the number of answers to give, and no negative --seed.")
        mask_flags = dict(classes=classes or None, void=void)
        return _teach_from_masks(Path(images), Path(answers), count, mask_flags, settings | dict(seed=seed or 0))
    if any(value is not None for value in (count, seed, void)):
        raise ConfigError("--count, --seed and --void go with --answers MASKS. Add that, or leave them out.")

    require("The page (the `teach` extra)", "starlette", "uvicorn")
    from mmseg_vbll.teaching.server import listen, serve

    root, files = _list_images(Path(images))
    files = without_held_out(files, settings["out_dir"], settings["start_from"])
    with listen(port) as sock, open_session(root, files, **settings) as session:
        _add_classes(session, classes)
        with working_in_background(session):
            serve(session, sock, on_ready)
        return _finish(session)
