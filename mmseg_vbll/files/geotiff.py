"""Read where an image lies, compare that with its mask, and write GeoTIFFs. This needs the `geo` extra."""

import errno
import importlib.util
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mmseg_vbll.errors import DataError, InstallError
from mmseg_vbll.files.atomic import atomic_path
from mmseg_vbll.files.decoding import is_georeferenced
from mmseg_vbll.files.tiff import has_every_tile

#: The side of the tiles that are written.
TILE = 256
# GDAL's cache of tiles would otherwise take a twentieth of the machine's memory.
_CACHE_BYTES = 2**26
# In pixels. A grid that was written as text, or by another program, has rounded numbers.
_GRID_TOLERANCE = 0.1
# `catch_warnings` changes a global, so two threads must not overlap in it.
_WARNINGS_LOCK = threading.Lock()


@dataclass(frozen=True)
class Grid:
    """Where an image's pixels lie, in rasterio's types.

    Attributes:
        size: the height and width.
        crs: None if the file has a world file alone.
        transform: from column and row to the CRS. None if only `gcps` or `rpcs` locate it.
        gcps: its ground control points.
        rpcs: its rational polynomial coefficients.
    """

    size: tuple[int, int]
    crs: Any
    transform: Any
    gcps: Any = None
    rpcs: Any = None


def has_rasterio() -> bool:
    return importlib.util.find_spec("rasterio") is not None


def missing_rasterio(path: Path) -> str:
    return (
        f"{path} is georeferenced, and reading that needs rasterio, from the extra mmseg-vbll[geo]. "
        "Run: pip install rasterio"
    )


def _settings() -> Any:
    """A context for calls to GDAL. Enter and leave it in one thread."""
    import rasterio

    # GDAL would list the whole folder for each file. It still looks for world files by name.
    return rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE", GDAL_CACHEMAX=_CACHE_BYTES)


def _open(path: Path, mode: str, **profile: Any) -> Any:
    import rasterio

    with _settings(), _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        return rasterio.open(path.absolute(), mode, **profile)


@contextmanager
def open_raster(path: Path, **profile: Any) -> Iterator[Any]:
    """`rasterio.open` for reading, with a bounded cache. Enter and leave it in one thread."""
    with _settings(), _open(path, "r", **profile) as file:
        yield file


def read_grid(path: Path) -> Grid:
    if not has_rasterio():
        raise InstallError(missing_rasterio(path))
    import rasterio

    try:
        with open_raster(path) as file:
            points, their_crs = file.gcps
            transform = None if file.transform.is_identity else file.transform
            return Grid(file.shape, file.crs or their_crs, transform, points or None, file.rpcs)
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError, UnicodeError) as error:
        raise DataError(f"The georeferencing of {path} cannot be read ({error}). Save it again.") from error


def _difference(image: Grid, mask: Grid) -> str | None:
    # One CRS has many spellings.
    if image.crs and mask.crs and image.crs != mask.crs and image.crs.to_proj4() != mask.crs.to_proj4():
        return f"its CRS is {mask.crs.to_string()[:60]}, and the image's {image.crs.to_string()[:60]}"
    if image.transform is None or mask.transform is None or image.transform.is_degenerate:
        return None
    corners = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])
    own, theirs = (
        np.reshape(grid.transform, (3, 3)) @ (corners * [[grid.size[1]], [grid.size[0]], [1]])
        for grid in (image, mask)
    )
    gap = np.abs(np.linalg.solve(np.reshape(image.transform, (3, 3)), theirs - own)).max()
    return f"its corners are up to {gap:.4g} pixels away" if gap > _GRID_TOLERANCE else None


def check_same_grid(image: Path, mask: Path) -> None:
    """For a georeferenced image. A mask with no georeferencing is taken to lie on the image's grid."""
    if is_georeferenced(mask) and (difference := _difference(read_grid(image), read_grid(mask))):
        raise DataError(
            f"{mask} lies on another grid than {image}: {difference}. "
            "Warp the mask onto the image's grid, with `gdalwarp -r near`."
        )


@contextmanager
def geotiff_writer(
    path: Path,
    grid: Grid,
    names: Sequence[str],
    dtype: DTypeLike,
    no_data: float,
    colours: Mapping[int, Sequence[int]] | None = None,
    tags: Mapping[str, str] | None = None,
) -> Iterator[Callable[[int, int, Iterable[np.ndarray]], None]]:
    """Write a tiled, compressed file with these bands, atomically. `colours` and `tags` are the first band's.

    Yields `write(top, left, bands)`. Give it whole tiles, since a tile that is written twice is stored twice.
    It may be called from another thread.
    """
    import rasterio

    place = dict(crs=grid.crs, transform=grid.transform, gcps=grid.gcps, rpcs=grid.rpcs)
    shape = dict(height=grid.size[0], width=grid.size[1], count=len(names), dtype=dtype, nodata=no_data)
    layout = dict(tiled=True, blockxsize=TILE, blockysize=TILE, interleave="band", bigtiff="if_safer")
    packing = dict(compress="deflate") | (dict(predictor=3, zlevel=1) if np.dtype(dtype).kind == "f" else {})
    unwritten = OSError(errno.EIO, "GDAL could not write the whole file. Is the disk full?", str(path))

    def write(top: int, left: int, bands: Iterable[np.ndarray]) -> None:
        for index, values in enumerate(bands, start=1):
            try:
                with _settings():
                    file.write(values, index, window=rasterio.windows.Window(left, top, *values.shape[::-1]))
            except rasterio.errors.RasterioIOError as error:
                raise unwritten from error

    with atomic_path(path) as partial:
        # GDAL would try to open what a killed run has left.
        partial.unlink(missing_ok=True)
        file = _open(partial, "w", driver="GTiff", **place, **shape, **layout, **packing)
        try:
            if colours:
                file.write_colormap(1, {value: tuple(colour) for value, colour in colours.items()})
            file.update_tags(1, **(tags or {}))
            file.descriptions = tuple(names)
            yield write
        finally:
            with _settings():
                file.close()
        # GDAL only logs a failure to write the tiles that were still in its cache.
        if not has_every_tile(partial):
            raise unwritten
