"""Write one image's outputs from the blocks of its prediction."""

import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmseg_vbll.io.array_file import ArrayFile
from mmseg_vbll.io.atomic import PARTIAL_SUFFIX, atomic_write, write_text
from mmseg_vbll.io.geotiff import Grid, geotiff_writer
from mmseg_vbll.io.pixel_size import pixel_area
from mmseg_vbll.maps import MAPS
from mmseg_vbll.objects.finding import FoundObject, find_objects
from mmseg_vbll.objects.locating import is_on_earth, locate
from mmseg_vbll.objects.settings import ObjectSpec
from mmseg_vbll.runs.block import Block, MetricState, mark_no_data, no_data_label
from mmseg_vbll.runs.drawing import for_display, is_tiny, panel_tiles
from mmseg_vbll.runs.edits import checksum_of
from mmseg_vbll.runs.image_files import GEOTIFF, TILES, ImageFiles, ImageRecord, has_only_tiffs
from mmseg_vbll.runs.image_result import ImageResult, view_picture, view_step
from mmseg_vbll.runs.page import planes_script, thumbnail
from mmseg_vbll.runs.spec import RUN_JSON, RunSpec

#: Takes a block's top row, its left column, and what the file stores of it.
_Write = Callable[[int, int, Any], None]


@dataclass(frozen=True)
class RunImage:
    """What a run needs to know of an input, beside its prediction.

    Attributes:
        source: its file, as the table shows it.
        size: its height and width.
        picture: RGB bytes at any size, for the panel and the page. None gives a grey one.
        grid: where it lies on the ground. With this, the labels and maps are written as GeoTIFFs too.
        stamp: numbers that change with its files, from `select_pending`.
        zoom: how many times as wide things are in it as in training.
    """

    source: str
    size: tuple[int, int]
    picture: np.ndarray | None = None
    grid: Grid | None = None
    stamp: Sequence[int] = ()
    zoom: float = 1


class ImageWriter:
    """In a `with` block, `add` each block once, from one thread at a time.

    The files get their names when the block ends, and the record is written last. After an error there is none.
    """

    #: Set when the `with` block has ended.
    record: ImageRecord

    def __init__(self, spec: RunSpec, files: ImageFiles, image: RunImage) -> None:
        self._spec, self._files, self._image, self.name = spec, files, image, files.name
        self._size = image.size[0], image.size[1]
        self._grid = image.grid or (Grid(self._size, None, None) if has_only_tiffs(image.size) else None)
        self._result = ImageResult(self._size, len(spec.classes), spec.background)
        self._metric_state: MetricState = {}
        self._open_files = ExitStack()
        self._writers: list[tuple[str, _Write]] | None = None
        self._is_located = bool(spec.objects and image.grid and is_on_earth(image.grid))
        self._objects: list[FoundObject] | None = None

    def __enter__(self) -> "ImageWriter":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open_files.__exit__(*failure)
        if failure[0] is None:
            if self._spec.draws:
                self._write_views()
            self._write_record()

    def add(self, block: Block) -> None:
        arrays = mark_no_data(block.arrays, block.valid, len(self._spec.classes))
        self._result.add(replace(block, arrays=arrays))
        for key, values in (block.metric_state or {}).items():
            self._metric_state[key] = self._metric_state.get(key, 0) + values

        maps = {name: values for name, values in arrays.items() if name in MAPS}
        bands = dict(maps)
        if "probs" in arrays:
            maps["probs"] = probs = arrays["probs"]
            bands |= {f"probs_{index}_{name}": probs[index] for index, name in enumerate(self._spec.classes)}
        if self._writers is None:
            self._writers = [(takes, self._open_files.enter_context(file)) for takes, file in self._outputs(bands)]
        content = dict(maps=maps, bands=bands.values(), labels=arrays.get("labels"), arrays=arrays)
        for takes, write in self._writers:
            write(block.top, block.left, content[takes])

    def _outputs(self, bands: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Each file's writer, after the name of what it takes. Only the first block tells the maps' names."""
        spec, path, size, grid = self._spec, self._files.path, self._size, self._grid
        if "maps" in spec.outputs:
            if not has_only_tiffs(size):
                yield "maps", _npz_writer(path("maps"), size)
            if grid:
                yield "bands", geotiff_writer(path("maps", GEOTIFF), grid, list(bands), np.float32, np.nan)
        if "labels" in spec.outputs:
            if not has_only_tiffs(size):
                yield "labels", _label_png_writer(path("labels"), size, spec)
            if grid:
                yield "labels", _label_geotiff_writer(path("labels", GEOTIFF), grid, spec)
        # Last, so that it ends first, and no file gets its name if it fails.
        if spec.objects:
            yield "arrays", self._object_finder(spec.objects)

    @contextmanager
    def _object_finder(self, spec: ObjectSpec) -> Iterator[_Write]:
        """Objects cross blocks, so what they are found from waits for the last, in nameless files."""
        planes: dict[str, Any] = {}
        kinds: dict[str, Any] = dict(labels=np.uint16, confidence=np.float32)
        kinds |= dict(unknown=np.float32) if spec.unknown in spec.learned else {}
        folder = self._files.root / "records"
        folder.mkdir(exist_ok=True)

        def write(top: int, left: int, arrays: Mapping[str, np.ndarray]) -> None:
            for name, kind in kinds.items():
                values = arrays[name].astype(kind, copy=False)
                if values.shape == self._size:
                    planes[name] = values
                    continue
                if name not in planes:
                    temporary = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
                    planes[name] = ArrayFile(temporary, values, self._size)
                planes[name].write(top, left, values)

        with ExitStack() as stack:
            yield write
            scratch = folder / f"{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
            in_blocks = isinstance(planes["labels"], ArrayFile)
            self._objects = find_objects(planes, spec, self._image.zoom, scratch if in_blocks else None)
        if self._image.grid and self._is_located:
            self._objects = locate(self._objects, self._image.grid, self._image.source)

    def _write_views(self) -> None:
        """Write what the panel and the page show of the image."""
        planes, path = self._result.planes, self._files.path
        picture = for_display(view_picture(self._image.picture, self._size), planes.get("valid"))
        if "panels" in self._spec.outputs:
            tiles: dict[str, Any] = panel_tiles(picture, planes)
            with atomic_write(path("panels", TILES)) as file:
                np.savez(file, **tiles)
        if "review" in self._spec.outputs:
            script = planes_script(picture, planes, self._objects or (), view_step(self._size))
            write_text(path("review", ".js"), script)
            with atomic_write(path("review", ".jpg")) as file:
                file.write(thumbnail(picture, planes, self._spec.palette))

    def _write_record(self) -> None:
        record = self._result.record(self.name, self._image.source, self._spec.held_out.absent)
        if self._grid and (area := pixel_area(self._grid)):
            record.scores["area_m2"] = area * self._result.pixels
        self.record = replace(
            record,
            stamp=list(self._image.stamp),
            labels_checksum=checksum_of(self._files.path("labels")),
            geotiff_checksum=checksum_of(self._files.path("labels", GEOTIFF)) if self._grid else None,
            georeferenced=self._grid is not None,
            version=RUN_JSON.version,
            located=self._is_located,
        )
        self._files.write_record(self.record, self._metric_state, self._objects)


def _narrowed(values: Sequence[Any]) -> np.ndarray:
    return np.array(values, np.uint8 if np.max(values) < 256 else np.uint16)


@contextmanager
def _label_png_writer(path: Path, size: tuple[int, int], spec: RunSpec) -> Iterator[_Write]:
    """A PNG is written in one piece, so this holds the labels until the end."""
    count = len(spec.classes)
    labels = np.empty(size, np.min_scalar_type(no_data_label(count)))

    def write(top: int, left: int, block: np.ndarray) -> None:
        labels[top : top + block.shape[0], left : left + block.shape[1]] = block

    yield write
    has_holes = bool(labels.max() >= count)
    if spec.label_values is not None:
        table = _narrowed([*spec.label_values, *[spec.no_data_value] * has_holes])
        picture = Image.fromarray(table[np.minimum(labels, count) if has_holes else labels])
    elif count + has_holes <= 256:
        picture = Image.fromarray(labels.astype(np.uint8, copy=False))
        colours = [*spec.palette, *[(0, 0, 0)] * (256 - count if has_holes else 0)]
        picture.putpalette([value for colour in colours for value in colour])
    else:
        picture = Image.fromarray(labels.astype(np.uint16, copy=False))
    clear = dict(transparency=spec.no_data_value) if has_holes and picture.mode == "P" else {}
    with atomic_write(path) as file:
        # Pillow would pack a short palette into 1 to 4 bits a pixel, which some readers rescale.
        picture.save(file, "PNG", bits=8, **clear)


@contextmanager
def _label_geotiff_writer(path: Path, grid: Grid, spec: RunSpec) -> Iterator[_Write]:
    """One band with a colour table. Label values that are colours go into that table."""
    count, has_colours = len(spec.classes), np.ndim(spec.label_values or ()) == 2
    numbers = [*spec.geotiff_values, no_data_label(count) if has_colours else spec.no_data_value]
    colours = spec.label_values if spec.label_values and has_colours else spec.palette
    table, legend = _narrowed(numbers), dict(zip(numbers, colours, strict=False))
    names = {f"CLASS_{number}": name for number, name in zip(numbers, spec.classes, strict=False)}
    with geotiff_writer(path, grid, ["labels"], table.dtype, numbers[-1], legend, names) as write:
        yield lambda top, left, labels: write(top, left, [table[np.minimum(labels, count)]])


@contextmanager
def _npz_writer(path: Path, size: tuple[int, int]) -> Iterator[_Write]:
    """Write image-sized arrays by name, a block at a time, without holding any of them.

    A zip file takes its members one after another, so the blocks wait in nameless files beside it.
    """
    waiting: dict[str, ArrayFile] = {}

    def write(top: int, left: int, arrays: Mapping[str, Any]) -> None:
        if all(values.shape[-2:] == size for values in arrays.values()):
            # Compression saves only an eighth, which is worth its time for a tiny image alone.
            (np.savez_compressed if is_tiny(size) else np.savez)(file, **arrays)
            return
        for name, values in arrays.items():
            if name not in waiting:
                temporary = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
                waiting[name] = ArrayFile(temporary, values, size)
            waiting[name].write(top, left, values)

    with atomic_write(path) as file, ExitStack() as stack:
        yield write
        if waiting:
            archive = stack.enter_context(zipfile.ZipFile(file, "w"))
            for name, array in waiting.items():
                with array.file, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    array.file.seek(0)
                    shutil.copyfileobj(array.file, member, 2**20)
