"""Compare a graph in onnxruntime with the model's own prediction. Importing this needs the `onnx` extra."""

import onnxruntime
import torch
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import interpolate

from mmseg_vbll.files.decoded import Decoded
from mmseg_vbll.files.image_format import ImageFormat
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.samples import maps_of

# Batch, height and width. None is that of the tracing.
# Small enough that torch, like the graph, runs the estimator on every pixel.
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


def predict_images(
    model: UncertaintyEncoderDecoder, images: Tensor, image_format: ImageFormat | None = None
) -> dict[str, Tensor]:
    if image_format and image_format.mean:
        # The graph's input holds only the chosen bands.
        every_band = ImageFormat(mean=image_format.mean, std=image_format.std)
        rasters = (every_band.read(Decoded(image.numpy()), "A test image") for image in images)
        loaded = [torch.from_numpy(raster.values).permute(2, 0, 1) for raster in rasters]
    else:
        loaded = list(images.permute(0, 3, 1, 2).flip(1))
    batch = model.data_preprocessor(dict(inputs=loaded, data_samples=[SegDataSample() for _ in loaded]))
    samples = model.predict(**batch, keep_logits=False)
    found = [dict(labels=sample.pred_sem_seg.data) | maps_of(sample) for sample in samples]
    return {name: torch.cat([maps[name] for maps in found]) for name in found[0]}


def _difference(name: str, found: Tensor, expected: Tensor) -> float:
    """The largest, in the map's own unit. Labels have none."""
    size = f"{expected.shape[2]}×{expected.shape[1]}"
    if found.shape != expected.shape or not found.isfinite().all():
        raise ValueError(f"at {size} pixels its `{name}` has another shape, or is not finite")
    gaps = (found - expected).abs()
    allowed = 0 if name == "labels" else _TOLERANCE * expected.abs().max() + 1e-6
    strays = int((~(gaps <= allowed)).sum())
    if strays > _STRAY_SHARE * gaps.numel():
        raise ValueError(f"at {size} pixels its `{name}` differs from torch's on {strays:,} of them")
    return 0.0 if name == "labels" else float(gaps.max())


def check_graph(
    graph: bytes, model: UncertaintyEncoderDecoder, image_format: ImageFormat
) -> tuple[list[tuple[int, int]], float]:
    """The heights and widths that were compared, and the largest difference in any map."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    sizes, differences = [], []
    for size in (*_SIZES, *_ODD_SIZES):
        images = _images(*size, image_format)
        try:
            expected = predict_images(model, images, image_format)
        except (AssertionError, RuntimeError):
            if size in _ODD_SIZES:
                continue
            raise
        found = session.run(list(expected), dict(image=images.numpy()))
        for (name, values), own in zip(expected.items(), found, strict=True):
            differences.append(_difference(name, torch.from_numpy(own), values))
        sizes.append(size[1:])
    return sizes, max(differences)
