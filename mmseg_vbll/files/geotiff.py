"""Read where an image lies, compare that with its mask, and write GeoTIFFs. This needs the `geo` extra."""

import importlib.util
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError, InstallError
from mmseg_vbll.files.atomic import atomic_write
from mmseg_vbll.files.decoding import is_georeferenced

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


def read_grid(path: Path) -> Grid:
    if not has_rasterio():
        raise InstallError(missing_rasterio(path))
    import rasterio

    try:
        with _WARNINGS_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            # GDAL would list the whole folder for each file. It still looks for world files by name.
            with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"), rasterio.open(path.absolute()) as file:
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


def write_geotiff(
    path: Path,
    grid: Grid,
    bands: Mapping[str, np.ndarray],
    no_data: float,
    colours: Mapping[int, Sequence[int]] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    """Write named H×W bands of one number type, tiled and compressed. `colours` and `tags` are the first's."""
    import rasterio

    dtype = next(iter(bands.values())).dtype
    place = dict(crs=grid.crs, transform=grid.transform, gcps=grid.gcps, rpcs=grid.rpcs)
    shape = dict(height=grid.size[0], width=grid.size[1], count=len(bands), dtype=dtype, nodata=no_data)
    packing = dict(compress="deflate", predictor=3, zlevel=1) if dtype.kind == "f" else dict(compress="deflate")
    # GDAL only logs a full disk, so it writes to memory, and Python to the file.
    with rasterio.MemoryFile() as memory:
        with _WARNINGS_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            opened = memory.open(
                driver="GTiff", tiled=True, interleave="band", bigtiff="if_safer", **place, **shape, **packing
            )
        with opened as file:
            if colours:
                file.write_colormap(1, {value: tuple(colour) for value, colour in colours.items()})
            file.update_tags(1, **(tags or {}))
            for index, (name, values) in enumerate(bands.items(), start=1):
                file.set_band_description(index, name)
                file.write(values, index)
        with atomic_write(path) as out:
            out.write(memory.getbuffer())
