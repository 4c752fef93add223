"""Read what GDAL knows of a raster, compare its grid with its mask's, and write GeoTIFFs."""

import errno
import itertools
import os
import re
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from numpy.typing import DTypeLike
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.transform import from_gcps

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import atomic_path, write_text
from mmseg_vbll.io.band_tags import RGB, Band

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

    def part(self, rows: slice, columns: slice) -> "Grid":
        """The grid of those pixels. Control points become the transform that fits them best."""
        (top, bottom, _), (left, right, _) = rows.indices(self.size[0]), columns.indices(self.size[1])
        transform = self.transform or (self.gcps and from_gcps(self.gcps))
        return Grid(
            (bottom - top, right - left), self.crs, transform and transform * transform.translation(left, top)
        )


def _gdal_env() -> Any:
    """A context for calls to GDAL. Enter and leave it in one thread."""
    # GDAL would list the whole folder for each file. It still looks for world files by name.
    return rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE", GDAL_CACHEMAX=_CACHE_BYTES)


def _open(path: Path, mode: str, **profile: Any) -> Any:
    with _gdal_env(), _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        return rasterio.open(path.absolute(), mode, **profile)


@contextmanager
def open_raster(path: Path, **profile: Any) -> Iterator[Any]:
    """`rasterio.open` for reading, with a bounded cache. Enter and leave it in one thread."""
    with _gdal_env(), _open(path, "r", **profile) as file:
        yield file


def _grid(file: Any) -> Grid:
    points, points_crs = file.gcps
    transform = None if file.transform.is_identity else file.transform
    return Grid(file.shape, file.crs or points_crs, transform, points or None, file.rpcs)


def read_grid(path: Path) -> Grid:
    try:
        with open_raster(path) as file:
            return _grid(file)
    except (RasterioError, rasterio.errors.CRSError, UnicodeError) as error:
        raise DataError(f"The georeferencing of {path} cannot be read ({error}). Save it again.") from error


def raster_tags(file: Any) -> dict[str, Any]:
    """The fields of DecodedImage that come from the header of an open raster."""
    bands, grid = [], _grid(file)
    tags = zip(
        file.indexes, file.descriptions, file.colorinterp, file.scales, file.offsets, file.units, strict=True
    )
    for index, name, colour, scale, offset, unit in tags:
        # Such a name only repeats the band's place.
        name = re.sub(rf"(?i)^(band|layer|channel)[ _]?0*{index}$", "", (name or "").strip())
        colour = next((primary for primary in RGB if name.lower() in (primary, primary[0])), colour.name)
        colour = "" if colour in ("undefined", "gray", "grey", "palette", "alpha") else colour
        bits = int(file.tags(index, "IMAGE_STRUCTURE").get("NBITS", 1))
        bands.append(Band(name, colour, scale, offset, unit or "", bits if bits > 1 and bits % 8 else None))
    located = any(part is not None for part in (grid.transform, grid.gcps, grid.rpcs)) or bool(grid.crs)
    return dict(georeferenced=located, bands=tuple(bands), band_no_data=file.nodatavals)


def gdal_mask(file: Any, window: Any = None) -> np.ndarray | None:
    """H×W, false where GDAL's mask marks no data. None unless it is internal, a `.msk` file or NODATA_VALUES."""
    flags = file.mask_flag_enums
    # A mask for each band, in a `.msk` file, has no flags.
    if MaskFlags.alpha in flags[0] or (flags[0] and MaskFlags.per_dataset not in flags[0]):
        return None
    return file.read_masks([1] if flags[0] else None, window=window).all(0)


def _grid_difference(image: Grid, mask: Grid) -> str | None:
    """Words for how the mask's grid differs from the image's, or None if it does not."""
    image_transform, mask_transform = (
        from_gcps(grid.gcps) if grid.gcps else grid.transform for grid in (image, mask)
    )
    if image_transform is None or mask_transform is None or image_transform.is_degenerate:
        return None
    corners = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])
    image_corners, mask_corners = (corners * [[grid.size[1]], [grid.size[0]], [1]] for grid in (image, mask))
    located, crs = np.reshape(mask_transform, (3, 3)) @ mask_corners, None
    # One CRS has many spellings, and may come with heights. What counts is where the corners land.
    if image.crs and mask.crs and image.crs != mask.crs:
        crs = f"its CRS is {mask.crs.to_string()[:60]}, and the image's {image.crs.to_string()[:60]}"
        try:
            located[:2] = warp.transform(mask.crs, image.crs, *located[:2])
        except (CPLE_BaseError, ValueError):  # They lie outside its domain, or a CRS is not on the Earth.
            if image.crs.to_proj4() != mask.crs.to_proj4():
                return crs
    gap = np.abs(np.linalg.solve(np.reshape(image_transform, (3, 3)), located) - image_corners).max()
    offset = f"its corners are up to {gap:.4g} pixels away"
    return None if gap <= _GRID_TOLERANCE else f"{offset}, and {crs}" if crs else offset


def check_same_grid(image: Path, mask: Path) -> None:
    """For a georeferenced image. A mask with no georeferencing is taken to lie on the image's grid."""
    try:
        grid = read_grid(mask)
    except DataError:  # Decoding reports a mask that is damaged, and this one may only be in a rare codec.
        return
    if difference := _grid_difference(read_grid(image), grid):
        raise DataError(
            f"{mask} lies on another grid than {image}: {difference}. "
            "Warp the mask onto the image's grid, with `gdalwarp -r near`."
        )


def _is_whole(path: Path) -> bool:
    """Whether the header can be read, and every tile lies in the file."""
    with suppress(RasterioError), open_raster(path) as file:
        size = path.stat().st_size
        for band, ((row, column), _) in itertools.product(file.indexes, file.block_windows()):
            extent = [file.get_tag_item(f"BLOCK_{key}_{column}_{row}", "TIFF", band) for key in ("OFFSET", "SIZE")]
            if None in extent or sum(map(int, extent)) > size:
                return False
        return True
    return False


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
    location = dict(crs=grid.crs, transform=grid.transform, gcps=grid.gcps, rpcs=grid.rpcs)
    shape = dict(height=grid.size[0], width=grid.size[1], count=len(names), dtype=dtype, nodata=no_data)
    layout = dict(tiled=True, blockxsize=TILE, blockysize=TILE, interleave="band", bigtiff="if_safer")
    packing = dict(compress="deflate") | (dict(predictor=3, zlevel=1) if np.dtype(dtype).kind == "f" else {})
    # GDAL does not pass on the cause of a failed write.
    unwritten = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    def write(top: int, left: int, bands: Iterable[np.ndarray]) -> None:
        for index, values in enumerate(bands, start=1):
            try:
                with _gdal_env():
                    file.write(values, index, window=rasterio.windows.Window(left, top, *values.shape[::-1]))
            except RasterioError as error:
                raise unwritten from error

    with atomic_path(path) as partial:
        # This raises a lack of permission as such. GDAL would also try to open what a killed run has left.
        partial.write_bytes(b"")
        try:
            file = _open(partial, "w", driver="GTiff", **location, **shape, **layout, **packing)
        except RasterioError as error:
            raise unwritten from error
        try:
            if colours:
                file.write_colormap(1, {value: tuple(colour) for value, colour in colours.items()})
            file.update_tags(1, **(tags or {}))
            file.descriptions = tuple(names)
            yield write
        finally:
            with _gdal_env():
                file.close()
        # GDAL only logs a failure to write the tiles that were still in its cache.
        if not _is_whole(partial):
            raise unwritten


def write_sidecar(path: Path, grid: Grid) -> None:
    """Georeference a picture of any format, with the `.aux.xml` that GDAL and QGIS read."""
    root = ElementTree.Element("PAMDataset")
    ElementTree.SubElement(root, "SRS").text = grid.crs.to_wkt() if grid.crs else ""
    ElementTree.SubElement(root, "GeoTransform").text = ", ".join(map(str, grid.transform.to_gdal()))
    write_text(Path(f"{path}.aux.xml"), ElementTree.tostring(root, "unicode"))


# QGIS writes statistics into the .aux.xml of any image that it opens, and those change no result.
_AUX_XML_ENTRIES = (
    r"<(SRS|GeoTransform|GCPList|NoDataValue|Scale|Offset|UnitType|Description|ColorInterp)\b.*?</\1>"
)


def sidecars_of(path: Path) -> list[Path]:
    """World files such as a.tfw, other georeferencing, GDAL's mask a.tif.msk, and a.tif.aux.xml."""
    stem, suffix = os.path.splitext(path)
    endings = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", ".tab", ".rpb", "_rpc.txt"]
    names = [stem + case(ending) for ending in endings for case in (str.lower, str.upper)]
    return [Path(name) for name in (*names, f"{path}.msk", f"{path}.aux.xml") if os.path.isfile(name)]


def checksums(path: Path) -> list[int]:
    """CRCs that change with whatever the image's sidecars say of it. Empty if they say nothing."""
    contents = []
    for file in sidecars_of(path):
        content = file.read_bytes()
        entries = re.finditer(f'{_AUX_XML_ENTRIES}|"NODATA_VALUES">[^<]*'.encode(), content, re.S)
        contents += [entry[0] for entry in entries] if file.suffix == ".xml" else [content]
    return list(map(zlib.crc32, contents))
