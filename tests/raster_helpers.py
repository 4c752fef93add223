"""GeoTIFFs as GDAL writes them, and a small data set of six bands."""

import numpy as np
import rasterio
from helpers import blocky_pair

from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import ImageFormat

CRS, TRANSFORM = "EPSG:32640", rasterio.Affine(0.5, 0, 330_000, 0, -0.5, 2_780_000)
BAND_NAMES = ("blue", "green", "red", "nir", "swir1", "swir2")
SIZE, NO_DATA = (40, 48), -9999
#: False in the top left corner.
VALID = np.add.outer(*map(np.arange, SIZE)) >= 20


def read_image(path, value_range=None):
    """Upright H×W×3 RGB bytes."""
    return ImageFormat(value_range).read(decode(path), path).values


def write_geotiff(path, values, names=(), valid=None, band_tags=None, **profile):
    """`values` is H×W or H×W×C, and `valid` becomes an internal mask. `band_tags` are those of every band."""
    bands = np.atleast_3d(values).transpose(2, 0, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    profile = dict(driver="GTiff", crs=CRS, transform=TRANSFORM) | profile
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "w", **shape, **profile) as file:
        file.write(bands)
        for index, name in enumerate(names, start=1):
            file.set_band_description(index, name)
        for key, value in (band_tags or {}).items():
            setattr(file, key, value if isinstance(value, list) else [value] * len(bands))
        if valid is not None:
            file.write_mask(valid)
    return path


def write_scenes(root, count=5, seed=0):
    """Only the last band tells the three classes apart. Returns the images and the labels."""
    rng, images, masks = np.random.default_rng(seed), [], []
    for index in range(count):
        labels = blocky_pair(rng, range(3), SIZE)[1]
        image = rng.normal(1000 * np.arange(1, 7), 50, (*SIZE, 6)).astype(np.int16)
        image[..., 5] += 600 * labels.astype(np.int16)
        image[~VALID], labels[~VALID] = NO_DATA, 0
        write_geotiff(root / f"images/n{index}.tif", image, BAND_NAMES, nodata=NO_DATA)
        write_geotiff(root / f"masks/n{index}.tif", labels)
        images.append(image)
        masks.append(labels)
    return np.stack(images), np.stack(masks)
