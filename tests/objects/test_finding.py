"""From maps to objects."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from object_helpers import CLASSES, discs, planes_of
from skimage import measure

from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.objects import finding
from mmseg_vbll.objects.finding import find_objects, numbered
from mmseg_vbll.objects.settings import Cleaning, ObjectSpec, learn_cleaning, learned_cleaning, object_labels


def found_in(mask, zoom=1, **cleaning):
    spec = ObjectSpec(CLASSES, {1: Cleaning(**dict(smoothing=0, least_size=0, fill_holes=0) | cleaning)})
    return find_objects(planes_of(np.where(mask, 0.9, 0.1)), spec, zoom)


def painted(objects, size):
    return numbered(dict(enumerate(objects, 1)), np.s_[0 : size[0], 0 : size[1]])


def noise(seed, size, blur):
    values = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=size), (0, 0), blur)
    return 1 / (1 + np.exp(-2 * values / values.std()))


def learned(masks, **options):
    return learned_cleaning(learn_cleaning([(mask > 0).astype(np.uint8) for mask in masks], 2, **options))[1]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(0.3, 3))
def test_uncleaned_objects_are_scikit_images_regions(seed, blur):
    mask = noise(seed, (24, 31), blur) > 0.5
    objects, regions = found_in(mask), measure.regionprops(measure.label(mask))
    expected = [
        (r.area, r.bbox[1], r.bbox[0], *r.image.shape[::-1], *np.add(r.centroid[::-1], 0.5)) for r in regions
    ]
    np.testing.assert_allclose(
        sorted((o.pixels, *o.box, *o.centre) for o in objects), sorted(expected), atol=0.006
    )
    assert all(found.outline.is_valid for found in objects)
    numbers = painted(objects, mask.shape)
    assert np.array_equal(numbers > 0, mask)
    assert np.bincount(numbers.ravel())[1:].tolist() == [found.pixels for found in objects]


def test_specks_go_small_holes_fill_and_large_ones_stay():
    mask = np.zeros((40, 60), bool)
    mask[5:35, 5:35], mask[10:12, 10:12], mask[20:30, 20:30] = True, False, False
    mask[:3, 50:53] = mask[20:23, 50:53] = mask[30:32, 50:55] = True
    objects = found_in(mask, least_size=10, fill_holes=4)
    assert [(found.pixels, len(found.outline.interiors)) for found in objects] == [(800, 1), (10, 0)]
    assert [found.pixels for found in found_in(mask, zoom=2, least_size=10, fill_holes=25)] == [900]


def test_touching_discs_are_split_and_an_ellipse_is_not():
    mask = discs((40, 90), [(15, 20), (31, 20)], 9).astype(np.uint8)
    cv2.ellipse(mask, (65, 20), (18, 8), 30, 0, 360, 1, -1)
    assert len(found_in(mask)) == 2
    centres = sorted(found.centre for found in found_in(mask, split=True))
    np.testing.assert_allclose(centres, [(15.5, 20.5), (31.5, 20.5), (65.5, 20.5)], atol=0.7)


def test_no_object_covers_pixels_with_no_data():
    planes = planes_of(np.where(discs((30, 30), [(15, 15)], 10), 0.9, 0.1))
    planes["confidence"][14:16, 14:16], planes["labels"][14:16, 14:16] = np.nan, 255
    (found,) = find_objects(planes, ObjectSpec(CLASSES, {1: Cleaning(2, 10, 50)}))
    assert not painted([found], (30, 30))[14:16, 14:16].any()
    assert found.confidence > 0.5


@pytest.mark.parametrize("on_disk", [False, True])
def test_tiles_change_no_object(on_disk, tmp_path, monkeypatch):
    probability = noise(0, (200, 260), 4) ** 2
    probability[100:103] = 0.99
    planes, spec = planes_of(probability), ObjectSpec(CLASSES, {1: Cleaning(1.5, 15, 15)})
    whole = find_objects(planes, spec)
    monkeypatch.setattr(finding, "TILE_SIDE", 64)
    monkeypatch.setattr(finding, "_LEAST_MARGIN", 0)
    assert find_objects(planes, spec, scratch=tmp_path / "scratch" if on_disk else None) == whole
    assert max(found.box[2] for found in whole) == 260
    assert not list(tmp_path.iterdir())


def test_confidence_falls_with_doubt_inside_and_around():
    inside = discs((40, 40), [(20, 20)], 8) > 0
    spec = ObjectSpec(CLASSES, {1: Cleaning(0)})
    sure, doubtful, blurred = (
        find_objects(planes_of(np.where(inside, *levels)), spec)[0].confidence
        for levels in ((0.95, 0.02), (0.6, 0.02), (0.95, 0.45))
    )
    assert sure > 0.99 > blurred > doubtful


def test_classes_do_not_overlap_but_unknown_objects_lie_on_them():
    labels = np.ones((100, 100), np.int16)
    labels[10:16, 10:16] = 2
    # The whole image is unfamiliar, as from another camera.
    unknown = np.select([discs(labels.shape, [(70, 70)]) > 0, discs(labels.shape, [(20, 70)]) > 0], [9, 6], 3.5)
    planes = dict(labels=labels, confidence=np.full(labels.shape, 0.9, "f4"), unknown=unknown.astype("f4"))
    spec = ObjectSpec(["land", "water", "boat"], dict.fromkeys([1, 2, 3], Cleaning(0, 10, 100)))
    objects = find_objects(planes, spec)
    assert sorted(found.pixels for found in objects if found.label < 3) == [36, 10_000 - 36]
    assert [found.centre for found in objects if found.label == 3] == [(70.5, 70.5), (20.5, 70.5)]


def test_settings_follow_the_labelled_objects():
    cells = learned([discs((64, 64), [(12, 12), (40, 15), (30, 45)], 7)] * 3)
    tumours = learned([discs((128, 128), [(60, 60)], 35)] * 3)
    assert cells.split and not tumours.split
    assert 35 < cells.least_size < 60 and 400 < tumours.least_size < 800
    assert tumours.smoothing == pytest.approx(5 * cells.smoothing, rel=0.15)


def test_vessels_survive_their_own_settings():
    mask = np.zeros((80, 80), np.uint8)
    for start in range(5, 80, 15):
        cv2.line(mask, (0, start), (79, start + 9), 1)
        cv2.line(mask, (start, 0), (start - 4, 79), 1)
    cleaning = learned([mask])
    assert not cleaning.split
    assert np.array_equal(painted(found_in(mask, **vars(cleaning)), mask.shape) > 0, mask > 0)


def test_one_lake_does_not_outweigh_the_ponds_nor_specks_a_prediction():
    lake = discs((400, 400), [(200, 200)], 180) + discs((400, 400), [(8, 8), (8, 390), (390, 8)], 3)
    assert learned([lake]).least_size < 29
    speckled = discs((128, 128), [(60, 60)], 35) + discs((128, 128), [(x, 5) for x in range(5, 120, 20)], 2)
    assert learned([speckled], predicted=True).least_size > 400


def test_classes_are_named_and_bad_settings_refused():
    classes = ["background", "Car", "unknown thing"]
    assert object_labels([], classes, 0) == [1, 2]
    assert object_labels(["unknown", "car"], classes, 0) == [1, 3]
    assert object_labels(["unknown"], ["road", "Unknown"], None) == [1]
    with pytest.raises(ConfigError, match=r"names cat\. Choose from background, Car"):
        object_labels(["cat"], classes, 0)
    for bad in (dict(smoothing=float("nan")), dict(smoothing=1e6), dict(least_size=-1)):
        with pytest.raises(ConfigError, match="--smoothing"):
            ObjectSpec(classes, {}, bad)
    with pytest.raises(CheckpointError, match="newer"):
        learned_cleaning(dict(version=2))
