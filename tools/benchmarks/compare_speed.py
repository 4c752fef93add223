"""Time and memory of Het-VBLL SegFormer-B0 beside its peers, on the same weights and threads."""

import argparse
from pathlib import Path

import torch

from speed.breakdown import profile_rows
from speed.exported import onnx_rows
from speed.inference import frame_rows, inference_rows, many_classes_memory_rows, many_classes_rows, option_rows
from speed.other_models import head_rows, layer_rows
from speed.second_opinion import second_opinion_rows
from speed.subjects import Subjects
from speed.trained import trained
from speed.training import loss_rows, step_rows, training_memory_rows
from speed.whole_runs import folder_rows, large_image_rows, run_memory_rows

_PARTS = dict(
    frame=frame_rows,
    inference=inference_rows,
    profile=profile_rows,
    layers=layer_rows,
    heads=head_rows,
    options=option_rows,
    classes=many_classes_rows,
    classes_memory=many_classes_memory_rows,
    second=second_opinion_rows,
    onnx=onnx_rows,
    step=step_rows,
    loss=loss_rows,
    folder=folder_rows,
    large=large_image_rows,
    training_memory=training_memory_rows,
    run_memory=run_memory_rows,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--camvid", type=Path, help="train the networks on it, once, and time its test frames")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/speed"), help="keeps those networks")
    parser.add_argument(
        "--checkpoint", type=Path, help="of a trained Het-VBLL SegFormer-B0 (default: CamVid's, or random weights)"
    )
    parser.add_argument("--images", type=Path, help="a folder of images (default: CamVid's, or generated scenes)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns of each (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    options = parser.parse_args()
    checkpoint, images = options.checkpoint, options.images
    if options.camvid:
        checkpoint = checkpoint or trained("SegFormer-B0", "het-vbll", options.camvid, options.work).checkpoint
        images = images or options.camvid / "test"
    subjects = Subjects(checkpoint, images, options.device, options.camvid, options.work)

    on_cpu = options.device == "cpu"
    hardware = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name(options.device)
    print(f"torch {torch.__version__}, {hardware}\n")
    print("| Work | Ours | Peer | Its figure | Ratio |\n|---|---:|---|---:|---:|")
    for part in options.only:
        for work, ours, peer, theirs, unit in _PARTS[part](subjects, options.rounds):
            compared = " | " if theirs is None else f"{theirs:.3g} {unit} | {ours / theirs:.3g}"
            print(f"| {work} | {ours:.3g} {unit} | {peer} | {compared} |", flush=True)


if __name__ == "__main__":
    main()
