"""Write one image's outputs from the blocks of its prediction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmseg_vbll.io.atomic import atomic_write, write_text
from mmseg_vbll.io.geotiff import Grid, geotiff_writer
from mmseg_vbll.io.pixel_size import pixel_area
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.block import Block, MetricState, mark_no_data
from mmseg_vbll.runs.edits import checksum_of
from mmseg_vbll.runs.image_files import GEOTIFF, TILES, ImageFiles, ImageRecord, has_only_tiffs
from mmseg_vbll.runs.image_result import ImageResult, view_picture
from mmseg_vbll.runs.label_files import LabelFiles
from mmseg_vbll.runs.npz import npz_writer
from mmseg_vbll.runs.overlays import for_display
from mmseg_vbll.runs.panel import tiles_of
from mmseg_vbll.runs.review_files import planes_script, thumbnail
from mmseg_vbll.runs.spec import RUN_JSON, RunSpec


@dataclass(frozen=True)
class ImageInfo:
    """What a run needs to know of an input, beside its prediction.

    Attributes:
        source: its file, as the table shows it.
        size: its height and width.
        picture: RGB bytes at any size, for the panel and the page. None gives a grey one.
        grid: where it lies on the ground. With this, the labels and maps are written as GeoTIFFs too.
        stamp: numbers that change with its files, from `select_pending`.
    """

    source: str
    size: tuple[int, int]
    picture: np.ndarray | None = None
    grid: Grid | None = None
    stamp: Sequence[int] = ()


class ImageWriter:
    """In a `with` block, `add` each block once, from one thread at a time.

    The files get their names when the block ends, and the record is written last. After an error there is none.
    """

    #: Set when the `with` block has ended.
    record: ImageRecord

    def __init__(self, spec: RunSpec, files: ImageFiles, image: ImageInfo) -> None:
        self._spec, self._files, self._image, self.name = spec, files, image, files.name
        self._size = height, width = image.size[0], image.size[1]
        self._grid = image.grid or (Grid((height, width), None, None) if has_only_tiffs(image.size) else None)
        self._result = ImageResult(self._size, len(spec.classes), spec.background)
        self._metric_state: MetricState = {}
        self._open_files = ExitStack()
        self._writers: list[tuple[str, Callable[[int, int, Any], None]]] | None = None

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
        content = dict(maps=maps, bands=bands.values(), labels=arrays.get("labels"))
        for takes, write in self._writers:
            write(block.top, block.left, content[takes])

    def _outputs(self, bands: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Each file's writer, after the name of what it takes. Only the first block tells the maps' names."""
        spec, path, size, grid = self._spec, self._files.path, self._size, self._grid
        if "maps" in spec.outputs:
            if not has_only_tiffs(size):
                yield "maps", npz_writer(path("maps"), size)
            if grid:
                yield "bands", geotiff_writer(path("maps", GEOTIFF), grid, list(bands), np.float32, np.nan)
        if "labels" in spec.outputs:
            labels = LabelFiles(spec.classes, spec.palette, spec.label_values)
            if not has_only_tiffs(size):
                yield "labels", labels.png_writer(path("labels"), size)
            if grid:
                yield "labels", labels.geotiff_writer(path("labels", GEOTIFF), grid)

    def _write_views(self) -> None:
        """Write what the panel and the page show of the image."""
        planes, path = self._result.planes, self._files.path
        picture = for_display(view_picture(self._image.picture, self._size), planes.get("valid"))
        if "panels" in self._spec.outputs:
            tiles: dict[str, Any] = tiles_of(picture, planes)
            with atomic_write(path("panels", TILES)) as file:
                np.savez(file, **tiles)
        if "review" in self._spec.outputs:
            write_text(path("review", ".js"), planes_script(picture, planes))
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
        )
        self._files.write_record(self.record, self._metric_state)
