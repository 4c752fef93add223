"""What decoding an image file gives, and the limits that every format shares."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError

#: Larger files are refused from their headers. With more than four bands, the limit falls in proportion.
MAX_PIXELS = 250_000_000


@dataclass(frozen=True)
class Decoded:
    """A file's content.

    Attributes:
        values: H×W, or H×W×C, in the file's own number type. Colours are in RGB order.
        alpha: H×W, if the file has that channel.
        palette: the N×3 colours, if `values` are indices.
        orientation: the EXIF orientation that was undone. 1 is upright.
        lossy: whether its compression changes values.
        inverted: whether low values are shown white, as in a WhiteIsZero TIFF.
        is_picture: whether the file calls its bands grey or RGB.
        alpha_is_band: whether `alpha` holds measurements. Many TIFF writers call any fourth band alpha.
        band_names: the name of each band, alpha last, or "". Empty if the file names none.
        georeferenced: whether the file, or one beside it, says where on earth it lies.
        no_data: the value that marks missing pixels.
        valid: H×W, false where the file's own mask marks missing pixels.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None
    orientation: int = 1
    lossy: bool = False
    inverted: bool = False
    is_picture: bool = True
    alpha_is_band: bool = False
    band_names: tuple[str, ...] = ()
    georeferenced: bool = False
    no_data: float | None = None
    valid: np.ndarray | None = None

    @property
    def band_count(self) -> int:
        """Without alpha."""
        return 3 if self.palette is not None else 1 if self.values.ndim == 2 else self.values.shape[2]


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an array that is stored with that EXIF orientation."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def is_transparency(alpha: np.ndarray) -> bool:
    """Whether most pixels are wholly clear or wholly opaque, as they are not in a band of measurements."""
    opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    # GDAL's own masks are 255 in any number type.
    return 2 * int(np.count_nonzero((alpha == 0) | (alpha == opaque) | (alpha == 255))) > alpha.size


def check_size(path: Path, pixels: float, bands: int = 1, pages: int = 1) -> None:
    limit = 4 * MAX_PIXELS // max(bands, 4)
    if pixels > limit:
        reason = f", the limit for {bands} bands" if bands > 4 else ""
        raise DataError(
            f"{path} has more than {limit // 10**6} megapixels{reason}. Cut it into tiles, or shrink it. Only "
            "`predict` takes more: from a TIFF, with the `geo` extra, without --labels, and with a test pipeline "
            "that neither resizes nor pads (--native-size leaves out resizing)."
        )
    if pages > 1:
        raise DataError(
            f"{path} has {pages} pages or frames. Save each as a file of its own or, if they are one image's "
            "bands, save them as one page: in tifffile, with planarconfig='contig' or 'separate'."
        )
