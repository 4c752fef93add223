"""How well the scores of `predict` rank CamVid's images by their errors, and find mistakes planted in its masks.

python tools/benchmarks/compare_review_scores.py CONFIG CHECKPOINT data/camvid
"""

import argparse
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import torch
from scipy.stats import rankdata, spearmanr
from tqdm import tqdm

from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.inference.arrays import to_arrays
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.models.blocks import TensorBlock
from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.image_result import ImageResult, disagreements
from mmseg_vbll.runs.score_table import mistake_scores, rankings
from review.planting import plant

_KINDS = ("object", "patch")
_PLANTINGS, _DRAWS = 3, 1000
_SCORES = (
    "expected_error",
    "interior_doubt",
    "class_doubt",
    "mean_total",
    "region_epistemic",
    "mean_novelty",
    "interior_novelty",
)


def _result(block: TensorBlock, mask: np.ndarray, classes: int) -> ImageResult:
    result = ImageResult(mask.shape, classes)
    result.add(Block(to_arrays(block, "An image", mask=torch.from_numpy(mask.astype(np.int32))[None])))
    return result


def measure(model: LoadedModel, data: Path, split: str) -> dict[str, list]:
    """Each score of each image, its `disputes`, and under a kind of mistake those that each planting gives."""
    classes, rng = model.classes, np.random.default_rng(0)
    images = find_inputs([data / split]).images
    labels = GivenLabels(data / f"{split}annot", {image: image.stem for image in images}, model)
    columns, rows = defaultdict(list), []
    for image in tqdm(images, split):
        source, mask = labels.read(image)
        (block,) = model.predict_blocks(source, *model.prepare(source), keep_logits=True)
        result = _result(block, mask, len(classes))
        rows.append(result.record("", "").scores)
        predicted = block.tensors["labels"][0].byte().cpu().numpy()
        edges = cv2.morphologyEx(predicted, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
        for name, value in dict(rows[-1], boundaries=edges.mean(), disputes=disagreements(result.planes)).items():
            columns[name].append(value)
        for kind in _KINDS * _PLANTINGS:
            planted = plant(mask.astype(np.uint8), len(classes), kind, rng)
            columns[kind].append(disagreements(_result(block, planted, len(classes)).planes))
    return columns | dict(label_next_rank=[-place for place in rankings(rows)["label_next_rank"]])


def beyond_boundaries(columns: dict[str, list], name: str) -> float:
    """The rank correlation with the error rate, once that of each with the boundaries is taken out."""
    precision = np.linalg.inv(np.corrcoef([rankdata(columns[key]) for key in (name, "error_rate", "boundaries")]))
    return float(-precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1]))


def share_found(columns: dict[str, list], kind: str) -> np.ndarray:
    """For each draw of a tenth of the masks to spoil, the share of them that reach the top tenth."""
    clean, planted, rng = columns["disputes"], columns[kind], np.random.default_rng(0)
    count, shares = round(len(clean) / 10), []
    for _ in range(_DRAWS):
        images, chosen = list(clean), rng.choice(len(clean), count, replace=False)
        for index in chosen:
            images[index] = planted[index * _PLANTINGS + rng.integers(_PLANTINGS)]
        shares.append(np.isin(chosen, np.argsort(mistake_scores(images))[-count:]).mean())
    return np.array(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("config", "checkpoint", "data"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    model = LoadedModel.load(options.config, options.checkpoint)
    splits = [measure(model, options.data, split) for split in ("val", "test")]

    print("| Score | `val` | `test` | `val`, beyond boundaries | `test`, beyond boundaries |\n|---|" + "---:|" * 4)
    for name in ("label_next_rank", *_SCORES, "boundaries"):
        cells = [f"{spearmanr(columns[name], columns['error_rate'])[0]:.2f}" for columns in splits]
        cells += ["–" if name == "boundaries" else f"{beyond_boundaries(columns, name):.2f}" for columns in splits]
        print(f"| `{name}` | {' | '.join(cells)} |")
    print("\n| Mistake | `val` | `test` |\n|---|---:|---:|")
    for kind in _KINDS:
        found = [share_found(columns, kind) for columns in splits]
        print(f"| {kind} | {' | '.join(f'{shares.mean():.0%} ± {shares.std():.0%}' for shares in found)} |")


if __name__ == "__main__":
    main()
