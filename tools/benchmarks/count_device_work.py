"""Count what one 1024×2048 frame would cost a GPU, beside stock mmseg. This needs no GPU, and measures no time."""

import argparse
from typing import Any
from unittest import mock

import torch

from device_work import Work, counting
from mmseg_vbll.inference.loading import build_model
from mmseg_vbll.models import blocks
from speed.subjects import Subjects, set_calibration

from mmseg.structures import SegDataSample  # isort: skip (mmseg cannot be imported before mmseg_vbll)

_SIZE = (1024, 2048)
HEADS = {"Het-VBLL": "HetVBLLSegformerHead", "t-VBLL": "TVBLLSegformerHead", "VBLL": "VBLLSegformerHead"}


def meta_model(classes: int, head: str | None) -> Any:
    """SegFormer-B0 with one of `HEADS`, a width and all the default maps. With no head, the stock model."""
    cfg = Subjects(None, None, "meta").config(classes, bayesian=head is not None)
    if head in ("t-VBLL", "VBLL"):
        cfg.model.decode_head.type = HEADS[head]
        del cfg.model.decode_head["noise_prior_scale"], cfg.model.decode_head["loss_decode"]
    model = build_model(cfg).eval()
    if head is not None:
        set_calibration(model)
    return model.to("meta")


def frame_work(model: Any, fused: bool = True, **options: Any) -> Work:
    """The work of `model.predict` on a second frame. The first leaves the constants on the device."""
    image = torch.empty(1, 3, *_SIZE, device="meta")
    # Meta tensors have no values for the kernels' check to compare.
    with mock.patch.object(blocks, "kernels_pass", return_value=fused), torch.no_grad():
        for _ in range(2):
            with counting() as work:
                model.predict(image, [SegDataSample(metainfo=dict(ori_shape=_SIZE, img_shape=_SIZE))], **options)
    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[19, 150])
    parser.add_argument("--by-file", action="store_true", help="also give each source file's operators and GB")
    options = parser.parse_args()
    print("| Classes | Model | Operators | GB moved | Waits |\n|---:|---|---:|---:|---:|")
    for classes in options.classes:
        models = {head: meta_model(classes, head) for head in HEADS}
        rows = {
            "Stock mmseg, labels only": frame_work(meta_model(classes, None)),
            **{head: frame_work(model, keep_logits=False) for head, model in models.items()},
            "Het-VBLL, with probabilities": frame_work(models["Het-VBLL"]),
            "Het-VBLL, without Triton": frame_work(models["Het-VBLL"], fused=False, keep_logits=False),
        }
        for name, work in rows.items():
            totals = f"{work.operators.total():,} | {work.bytes.total() / 1e9:.1f} | {work.waits.total()}"
            print(f"| {classes} | {name} | {totals} |", flush=True)
            for file, moved in work.bytes.most_common() if options.by_file else ():
                print(f"| | {file} | {work.operators[file]} | {moved / 1e9:.2f} | {work.waits[file]} |")


if __name__ == "__main__":
    main()
