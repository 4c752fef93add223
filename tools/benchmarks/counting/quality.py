"""How good the objects, their confidence and their drafts are."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from skimage import measure
from skimage.morphology import skeletonize
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from counting.tasks import VOID, Case
from mmseg_vbll import apis
from mmseg_vbll.io.annotations import find_annotations
from mmseg_vbll.io.annotations.coco import CocoShapes
from mmseg_vbll.objects.confidence import evidence
from mmseg_vbll.objects.finding import find_regions, numbered
from mmseg_vbll.objects.matching import matches
from mmseg_vbll.objects.probability import Probabilities

Rows = Iterator[list[str]]


def _given(case: Case, name: str) -> np.ndarray:
    objects = {number: found for number, found in case.run.objects_at(name).items() if found.label == case.label}
    return numbered(objects, case.run.place(name)[1])


def _plain(case: Case, name: str) -> np.ndarray:
    """The connected components of the labels, or of `unknown` above 3."""
    if case.label < len(case.run.spec.classes):
        return measure.label(case.run.labels(name) == case.label)
    return measure.label(np.load(case.run.files(name).path("maps"))["unknown"] > 3)


def _outside_void(numbers: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The numbers of the objects that lie mostly on labelled pixels. Nobody knows whether the others are real."""
    sizes, on_void = (np.bincount(numbers.ravel(), weights) for weights in (None, (mask == VOID).ravel()))
    return np.flatnonzero(on_void[1:] < sizes[1:] / 2) + 1


def objects(cases: Sequence[Case]) -> Rows:
    """Each cell has the figure of the objects, and then that of plain connected components."""
    yield [
        "Objects; connected components",
        "Images",
        "True objects",
        "Given ÷ true",
        "F1",
        "Count's error",
        "Dice",
    ]
    for case in cases:
        figures = []
        for method in (_given, _plain):
            rows = []
            for name in case.run.table.names:
                numbers, truth, (mask, _) = method(case, name), case.true_objects(name), case.truth(name)
                predicted, real = (numbers > 0) & (mask != VOID), len(matches(numbers, truth)[0])
                overlap, areas = (predicted & (truth > 0)).sum(), predicted.sum() + (truth > 0).sum()
                rows.append((len(_outside_void(numbers, mask)), truth.max(), real, overlap, areas))
            given, true, real, overlap, areas = np.transpose(rows)
            error = np.median(np.abs(given - true) / np.maximum(true, 1))
            f1, dice = 2 * real.sum() / (given + true).sum(), np.mean(2 * overlap[areas > 0] / areas[areas > 0])
            figures.append([f"{given.sum() / true.sum():.2f}", f"{f1:.2f}", f"{error:.0%}", f"{dice:.3f}"])
        yield [case.title, str(len(true)), str(true.sum()), *map("; ".join, zip(*figures, strict=True))]


def thin_things(case: Case) -> Rows:
    yield ["Share of the true centre lines", "In the labels", "In the objects"]
    counts = np.zeros(3)
    for name in case.run.table.names:
        lines = skeletonize(case.true_objects(name) > 0)
        counts += lines.sum(), (_plain(case, name)[lines] > 0).sum(), (_given(case, name)[lines] > 0).sum()
    yield [case.title, *(f"{count / counts[0]:.1%}" for count in counts[1:])]


def confidence(cases: Sequence[Case]) -> Rows:
    yield ["AUROC", "Objects", "Real", "Mean `confidence`", "`confidence`", "Mean probability", "Size"]
    for case in cases:
        rows, plane = [], "unknown" if case.label == len(case.run.spec.classes) else "confidence"
        for name, verdicts in case.verdicts.items():
            numbers, values = _given(case, name), np.load(case.run.files(name).path("maps"))[plane]
            for number in _outside_void(numbers, case.truth(name)[0]):
                found, is_real = case.run.objects(name)[number - 1], number in verdicts[case.label].real
                rows.append((is_real, found.confidence, values[numbers == number].mean(), found.pixels))
        real, *scores = np.transpose(rows)
        areas = [f"{roc_auc_score(real, score):.3f}" for score in scores]
        yield [case.title, str(len(real)), f"{real.mean():.2f}", f"{scores[0].mean():.2f}", *areas]


def _draft_figures(case: Case, format: str, folder: Path) -> str:
    """The median vertices of the objects' polygons, and the median and the least IoU with their masks."""
    apis.pick(case.run.root, min(20, len(case.run.table.names)), "training", folder, format=format)
    annotations, vertices, ious = find_annotations(folder), [], []
    assert annotations is not None
    for pair in annotations.pairs:
        (shapes,), numbers = pair.masks, _given(case, Path(pair.name).name)
        assert not isinstance(shapes, Path)
        drawn = shapes.draw(numbers.shape, numbered=True)
        if isinstance(shapes, CocoShapes):
            corners = [
                sum(part.size // 2 for part in parts) if isinstance(parts, list) else 0
                for _, parts in shapes.segmentations
            ]
        else:
            corners = [len(shape["points"]) for shape in json.loads(shapes.path.read_text())["shapes"]]
        for number in np.unique(numbers)[1:]:
            shape = np.bincount(drawn[numbers == number]).argmax()
            vertices.append(corners[shape - 1])
            ious.append(
                ((drawn == shape) & (numbers == number)).sum() / ((drawn == shape) | (numbers == number)).sum()
            )
    return f"{np.median(vertices):.0f} at {np.median(ious):.3f} ({np.quantile(ious, 0.05):.3f})"


def drafts(cases: Sequence[Case]) -> Rows:
    yield ["Vertices at IoU (5th percentile)", "COCO", "labelme"]
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            yield [
                case.title,
                *(_draft_figures(case, format, Path(folder, format)) for format in ("coco", "labelme")),
            ]


def _evidence(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """The terms of each object's confidence, and whether it is real."""
    spec, terms, real = case.run.spec.objects, [], []
    assert spec is not None
    for name, verdicts in case.verdicts.items():
        planes = dict(np.load(case.run.files(name).path("maps")), labels=case.run.labels(name))
        probabilities = Probabilities(planes, len(spec.classes))
        numbers = {(*found.box[:2], found.pixels): n for n, found in case.run.objects_at(name).items()}
        for label, region in find_regions(probabilities, spec):
            if label == case.label:
                terms.append(evidence(region, label, probabilities, 1))
                real.append(numbers[(*region.bounds[:2], region.area)] in verdicts[label].real)
    return np.array(terms), np.array(real)


def weights(cases: Sequence[Case]) -> Rows:
    """Logistic regression, in which each class weighs the same."""
    yield ["Objects", "Mean probability", "Expected IoU", "Size", "Bias"]
    terms, real = zip(*map(_evidence, cases), strict=True)
    shares = np.concatenate([np.full(len(each), 100 / len(each)) for each in real])
    fit = LogisticRegression(C=30, max_iter=500).fit(np.vstack(terms), np.concatenate(real), shares)
    yield [str(len(shares)), *(f"{weight:.2f}" for weight in (*fit.coef_[0], *fit.intercept_))]
