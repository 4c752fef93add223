"""Compare a graph in onnxruntime with what `predict` gives. Importing this needs the `onnx` extra."""

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mmseg_vbll.apis.exporting.graph_input import loads_grey
from mmseg_vbll.errors import DataError
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.sources import ImageSource
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.image_format import ImageFormat, Raster

# Batch, height and width. None is that of the tracing.
_SIZES = ((1, 128, 320), (2, 192, 160))
# A backbone such as UNet refuses these in torch too.
_ODD_SIZES = ((1, 131, 97), (3, 19, 45))
# Of each map's largest value.
_TOLERANCE = 1e-3
# Rounding can move a pixel across a tie of two classes, or from the series to the quadrature.
_STRAY_SHARE = 1e-3


def _images(count: int, height: int, width: int, image_format: ImageFormat) -> Tensor:
    """Patches of colour with some grain, as N×H×W×3 bytes or as bands in their own units."""
    generator, channels = torch.Generator().manual_seed(0), len(image_format.mean) or 3
    patches = interpolate(torch.rand(count, channels, 6, 7, generator=generator), (height, width))
    grain = torch.rand(count, channels, height, width, generator=generator)
    shades = (215 * patches + 40 * grain).permute(0, 2, 3, 1).contiguous()
    if not image_format.mean:
        return shades.byte()
    return (shades / 64 - 2) * torch.tensor(list(image_format.std)) + torch.tensor(list(image_format.mean))


def _predicted(loaded: LoadedModel, image: np.ndarray) -> dict[str, Tensor]:
    # The graph's input holds only the chosen bands.
    scaling, file = loaded.image_format, DecodedImage(image[..., 0] if loads_grey(loaded) else image)
    image_format = ImageFormat(mean=scaling.mean, std=scaling.std)
    raster = image_format.read(file, "A test image") if scaling.mean else Raster(image)
    source = ImageSource(None, file, image_format, raster)
    (block,) = loaded.predict_blocks(source, *loaded.prepare(source))
    return dict(labels=block.tensors["labels"]) | block.maps


def _difference(name: str, actual: Tensor, expected: Tensor) -> float:
    """The largest, in the map's own unit. Labels have none."""
    size = f"{expected.shape[2]}×{expected.shape[1]}"
    if actual.shape != expected.shape or not actual.isfinite().all():
        raise ValueError(f"at {size} pixels its `{name}` has another shape, or is not finite")
    gaps = (actual - expected).abs()
    allowed = 0 if name == "labels" else _TOLERANCE * expected.abs().max() + 1e-6
    strays = int((~(gaps <= allowed)).sum())
    if strays > _STRAY_SHARE * gaps.numel():
        raise ValueError(f"at {size} pixels its `{name}` differs from torch's on {strays:,} of them")
    return 0.0 if name == "labels" else float(gaps.max())


def check_graph(graph: bytes, loaded: LoadedModel) -> tuple[list[tuple[int, int]], float]:
    """The heights and widths that were compared, and the largest difference in any map."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names, sizes, differences = [output.name for output in session.get_outputs()], [], []
    crops = [
        network.test_cfg.crop_size[1] for network in loaded.model.networks() if network.test_cfg.mode == "slide"
    ]
    wide = [(1, 64, 32 * int(max(crops) / 24 / max(loaded.scaling.of(None)[1], 0.5) + 1))] if crops else []
    for size in (*_SIZES, *_ODD_SIZES, *wide):
        images = _images(*size, loaded.image_format)
        images = images[..., [0, 0, 0]] if loads_grey(loaded) else images
        try:
            each = [_predicted(loaded, image) for image in images.numpy()]
        except (AssertionError, RuntimeError, DataError):
            if size in _SIZES:
                raise
            continue
        expected = {name: torch.cat([maps[name] for maps in each]) for name in names}
        actual = session.run(list(expected), dict(image=images.numpy()))
        for (name, values), output in zip(expected.items(), actual, strict=True):
            differences.append(_difference(name, torch.from_numpy(output), values))
        sizes.append(size[1:])
    return sizes, max(differences)
