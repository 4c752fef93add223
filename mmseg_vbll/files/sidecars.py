"""The files that GIS programs keep beside an image: world files, `.aux.xml` and `.msk`."""

import os
import re
import zlib
from pathlib import Path


def _auxiliary_text(path: Path) -> str:
    name = f"{path}.aux.xml"
    return Path(name).read_text(encoding="utf-8", errors="replace") if os.path.isfile(name) else ""


def _world_files(path: Path) -> list[str]:
    """Such as a.tfw, for a.tif."""
    stem, suffix = os.path.splitext(path)
    endings = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    return list(filter(os.path.isfile, (stem + case(end) for end in endings for case in (str.lower, str.upper))))


def has_location(path: Path) -> bool:
    """Whether a world file or GDAL's a.tif.aux.xml says where the image lies."""
    return bool(_world_files(path) or re.search("<GeoTransform|<GCPList", _auxiliary_text(path)))


def no_data_value(path: Path) -> float | None:
    found = re.search(r"<NoDataValue[^>]*>([^<]+)<", _auxiliary_text(path))
    return float(found[1]) if found else None


def mask_file(path: Path) -> Path | None:
    """A TIFF that is zero where the image has no data."""
    return Path(name) if os.path.isfile(name := f"{path}.msk") else None


def checksums(path: Path) -> list[int]:
    """Changes with whatever these files say of the image. Empty if they say nothing."""
    files = [Path(name).read_bytes() for name in (*_world_files(path), mask_file(path)) if name]
    # QGIS writes statistics there for any image that it opens.
    entries = re.finditer(r"<(SRS|GeoTransform|GCPList|NoDataValue)\b.*?</\1>", _auxiliary_text(path), re.S)
    return [zlib.crc32(content) for content in (*files, *(entry[0].encode() for entry in entries))]
