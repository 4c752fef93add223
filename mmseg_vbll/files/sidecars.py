"""Find the files that GIS programs keep beside an image. GDAL reads them."""

import os
import re
import zlib
from pathlib import Path

# QGIS writes statistics into the .aux.xml of any image that it opens, and those change no result.
_ENTRIES = r"<(SRS|GeoTransform|GCPList|NoDataValue|Scale|Offset|UnitType|Description|ColorInterp)\b.*?</\1>"


def sidecars_of(path: Path) -> list[Path]:
    """World files such as a.tfw, other georeferencing, GDAL's mask a.tif.msk, and a.tif.aux.xml."""
    stem, suffix = os.path.splitext(path)
    endings = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", ".tab", ".rpb", "_rpc.txt"]
    names = [stem + case(ending) for ending in endings for case in (str.lower, str.upper)]
    return [Path(name) for name in (*names, f"{path}.msk", f"{path}.aux.xml") if os.path.isfile(name)]


def checksums(path: Path) -> list[int]:
    """Changes with whatever these files say of the image. Empty if they say nothing."""
    contents = []
    for file in sidecars_of(path):
        content = file.read_bytes()
        entries = re.finditer(f'{_ENTRIES}|"NODATA_VALUES">[^<]*'.encode(), content, re.S)
        contents += [entry[0] for entry in entries] if file.suffix == ".xml" else [content]
    return list(map(zlib.crc32, contents))
