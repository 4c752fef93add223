"""The files that GIS programs keep beside an image: world files, `.aux.xml` and `.msk`."""

import os
import re
from pathlib import Path


def _auxiliary_text(path: Path) -> str:
    name = f"{path}.aux.xml"
    return Path(name).read_text(encoding="utf-8", errors="replace") if os.path.isfile(name) else ""


def has_location(path: Path) -> bool:
    """Whether a world file, such as a.tfw for a.tif, or GDAL's a.tif.aux.xml says where the image lies."""
    stem, suffix = os.path.splitext(path)
    endings = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"]
    if any(os.path.isfile(stem + spelled(ending)) for ending in endings for spelled in (str.lower, str.upper)):
        return True
    # QGIS writes this file for any image that it opens, with statistics alone.
    return bool(re.search("<GeoTransform|<GCPList", _auxiliary_text(path)))


def no_data_value(path: Path) -> float | None:
    found = re.search(r"<NoDataValue[^>]*>([^<]+)<", _auxiliary_text(path))
    return float(found[1]) if found else None


def mask_file(path: Path) -> Path | None:
    """A TIFF that is zero where the image has no data."""
    return Path(name) if os.path.isfile(name := f"{path}.msk") else None
