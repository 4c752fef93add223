"""Drafts come back through `--labels` and `init` as they were written."""

import errno
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from draft_helpers import CLASSES, PALETTE, SIZE, assert_same, make_drafts, read_back, scene
from folder_helpers import init
from helpers import save_image
from mmengine import Config
from mmseg.registry import DATASETS
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import DRAFT_FORMATS, Draft, write_drafts
from mmseg_vbll.io.decoding import decode

every_format = pytest.mark.parametrize("format", DRAFT_FORMATS)
STOCK = dict(type="BaseSegDataset", img_suffix=".jpg", seg_map_suffix="_gt.png")


@pytest.fixture
def drafts(tmp_path):
    return make_drafts(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def sources(drafts):
    return [draft.source for draft in drafts]


def samples(config):
    cfg = Config.fromfile(config)
    for split in ("train", "val"):
        dataset = DATASETS.build(dict(cfg[f"{split}_dataloader"].dataset, pipeline=cfg.test_pipeline))
        yield from (dataset[index] for index in range(len(dataset)))


@every_format
@pytest.mark.parametrize(
    ("classes", "background"), [(CLASSES, 1), (["0", "1", "class 2"], None), (["a\xa0b", "tissue", "A b"], 1)]
)
def test_any_untouched_draft_is_read_back_exactly(format, classes, background, drafts, out, tmp_path):
    rng = np.random.default_rng(0)
    for draft in make_drafts(tmp_path / "data", [f"{index}.png" for index in range(6)]):
        field = np.asarray(Image.fromarray(rng.random((5, 7), np.float32)).resize(SIZE[::-1], Image.BICUBIC))
        field = field + rng.normal(0, rng.choice([0, 0.03, 0.1]), SIZE)
        drafts.append(replace(draft, labels=np.array([0, 1, 2, 255], np.uint8)[(field * 6).astype(int) % 4]))
    write_drafts(format, out, iter(drafts), classes, PALETTE, background)
    assert_same(read_back(out, sources(drafts), classes), drafts)


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_that_is_being_written_is_neither_shared_nor_read(exists, drafts, tmp_path):
    out, killed = tmp_path / "work/out", tmp_path / "killed"
    (out if exists else out.parent).mkdir(parents=True)

    def interrupted():
        yield from drafts[:3]
        with pytest.raises(DataError, match="Another run is writing"):
            write_drafts("png", out, drafts[3:], CLASSES, PALETTE)
        shutil.copytree(out.parent, killed)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(DataError, match=r"out could not be written .*No space left"):
        write_drafts("png", out, interrupted(), CLASSES, PALETTE)
    assert out.exists() == exists and not any(out.parent.rglob("*.png"))
    (masks,) = killed.rglob("masks")
    for folder in (killed / "out", killed, masks.parent):
        with pytest.raises(DataError):
            init(folder)
    write_drafts("png", killed / "out", drafts[3:5], CLASSES, PALETTE)
    assert len([*killed.rglob("masks/**/*.png")]) == 2
    assert_same(read_back(killed / "out", sources(drafts)), drafts[3:5])


@pytest.mark.slow
@every_format
def test_init_reads_what_was_written(format, drafts, out):
    classes = CLASSES if format in ("png", "cvat") else ["0", "1", "class 2"]
    write_drafts(format, out, drafts, classes, PALETTE)
    config = init(out).config
    assert (Config.fromfile(config).classes, Config.fromfile(config).palette) == (classes, PALETTE)
    expected, found = {draft.source.read_bytes(): draft.labels for draft in drafts}, list(samples(config))
    assert len(found) == len(drafts)
    for sample in (sample["data_samples"] for sample in found):
        with open(sample.img_path, "rb") as file:
            assert np.array_equal(sample.gt_sem_seg.data[0], expected[file.read()])


@every_format
def test_the_models_own_mask_values_play_no_part(format, drafts, out):
    write_drafts(format, out, drafts[:2], CLASSES, PALETTE)
    for dataset in (
        STOCK | dict(reduce_zero_label=True),
        dict(type="FolderSegDataset", mask_values=[255, 0, 1], void_values=[2]),
        dict(type="FolderSegDataset", mask_values=PALETTE[::-1]),
        dict(type="ExportDataset", format="coco", export_names=CLASSES[::-1], void_values=["roof"]),
    ):
        assert_same(read_back(out, sources(drafts), dataset=dataset), drafts[:2])


@every_format
@pytest.mark.parametrize("palette", [[[255] * 3, [0] * 3, [1] * 3], [[9, 9, 0], [9, 9, 0], [224, 224, 192]], []])
def test_any_palette_keeps_the_classes_apart(format, palette, drafts, out):
    write_drafts(format, out, drafts[:1], CLASSES, palette)
    assert_same(read_back(out, sources(drafts[:1])), drafts[:1])


@every_format
def test_another_model_reads_them_by_name(format, drafts, out):
    write_drafts(format, out, drafts[:1], CLASSES, PALETTE)
    swapped = np.where(drafts[0].labels == 255, 255, 2 - drafts[0].labels)
    assert_same(read_back(out, sources(drafts[:1]), CLASSES[::-1]), [replace(drafts[0], labels=swapped)])


@every_format
def test_a_draft_goes_only_to_its_own_image_even_once_that_is_moved(format, drafts, out, tmp_path):
    write_drafts(format, out, [drafts[0], drafts[4]], CLASSES, PALETTE)
    assert_same(read_back(out, sources(drafts)), [drafts[0], drafts[4]])
    with pytest.raises(DataError, match="is named like an input"):
        read_back(out, sources(drafts[1:2]))
    (tmp_path / "data").rename(tmp_path / "moved")
    moved = [replace(own, source=tmp_path / "moved" / own.source.relative_to(tmp_path / "data")) for own in drafts]
    assert_same(read_back(out, sources(moved)), [moved[0], moved[4]])


@pytest.mark.parametrize("format", ["coco", "cvat", "labelme"])
def test_names_alone_match_an_export_that_has_lost_its_list(format, drafts, out):
    write_drafts(format, out, drafts[:5], CLASSES, PALETTE)
    (out / "drafts.json").unlink()
    assert_same(read_back(out, sources(drafts[:7])), drafts[:5])


@every_format
@pytest.mark.parametrize("exif_orientation", [3, 6])
def test_a_rotated_photograph_is_upright_for_every_tool(format, exif_orientation, out, tmp_path):
    exif, source = Image.Exif(), tmp_path / "photo.jpg"
    exif[0x0112] = exif_orientation
    Image.new("RGB", SIZE if exif_orientation == 6 else SIZE[::-1]).save(source, exif=exif)
    draft = Draft("photo", source, scene(0), lambda: decode(source).values)
    write_drafts(format, out, [draft], CLASSES, PALETTE)
    with Image.open(*out.rglob("photo.jpg")) as copy:
        assert copy.size == SIZE[::-1] and not copy.getexif()
    assert_same(
        read_back(out, [source], dataset=dict(type="FolderSegDataset", mask_orientation="stored")), [draft]
    )


@pytest.mark.slow
def test_tools_get_a_picture_of_many_bands_and_init_gets_the_bands(out, tmp_path):
    drafts, picture = [], np.full((*SIZE, 3), 7, np.uint8)
    for seed in range(2):
        bands = np.random.default_rng(seed).integers(0, 4000, (*SIZE, 5), np.uint16)
        tifffile.imwrite(tmp_path / f"{seed}.tif", bands, photometric="minisblack", planarconfig="contig")
        drafts.append(Draft(str(seed), tmp_path / f"{seed}.tif", scene(seed), lambda: picture))
    write_drafts("coco", out, drafts, CLASSES, PALETTE)
    assert any(np.array_equal(decode(file).values, picture) for file in out.rglob("0.png"))
    assert [len(sample["inputs"]) for sample in samples(init(out).config)] == [5, 5]
    for draft in drafts:
        draft.source.unlink()
    with pytest.raises(DataError, match=r"0\.tif is gone"):
        init(out)


@pytest.mark.parametrize("editor", ["rgb", "rgba", "renumbered", "indices"])
def test_a_png_mask_may_be_saved_in_an_editors_own_way(editor, drafts, out):
    write_drafts("png", out, drafts[:1], CLASSES, PALETTE)
    with Image.open(out / "masks/a.png") as mask:
        mask.paste(2, (0, 0, 9, 9))
        edited = np.array(mask)
        ways = dict(renumbered=mask.remap_palette([255, 2, 0, 1]), indices=Image.fromarray(edited))
        (ways.get(editor) or mask.convert(editor.upper())).save(out / "masks/a.png")
    assert_same(read_back(out, sources(drafts[:1])), [replace(drafts[0], labels=edited)])


def test_a_removed_mask_is_not_an_empty_one(drafts, out):
    write_drafts("cvat", out, drafts[:2], CLASSES, PALETTE)
    (out / "SegmentationClass/day1/a.png").unlink()
    assert_same(read_back(out, sources(drafts)), drafts[:1])


def test_an_export_that_is_unzipped_over_the_drafts_counts(drafts, out, tmp_path):
    write_drafts("cvat", out, drafts[:2], CLASSES, PALETTE)
    corrected = [replace(drafts[0], labels=scene(9)), replace(drafts[1], labels=np.ones(SIZE, np.uint8))]
    write_drafts("coco", tmp_path / "coco", corrected, CLASSES, PALETTE)
    shutil.move(tmp_path / "coco/annotations", out)
    assert_same(read_back(out, sources(drafts)), corrected)
    shutil.rmtree(out / "annotations")

    # CVAT heads its labelmap.txt, and exports no mask for an image whose shapes were all deleted.
    (out / "labelmap.txt").write_bytes(b"# label:color_rgb:parts:actions\n" + (out / "labelmap.txt").read_bytes())
    save_image(np.array(Image.open(out / "SegmentationClass/a.png")), out / "SegmentationClass/a.png")
    assert_same(read_back(out, sources(drafts)), [drafts[0], corrected[1]])
    (out / "SegmentationClass/day1/a.png").rename(out / "SegmentationClass/day1/a (1).png")
    assert_same(read_back(out, sources(drafts)), drafts[:1])


def test_black_paint_is_not_taken_for_the_first_class(drafts, out):
    write_drafts("png", out, drafts[:1], CLASSES, PALETTE)
    save_image(np.array([[0, 0, 0], PALETTE[1]], np.uint8)[scene(0) % 2], out / "masks/a.png")
    with pytest.raises(DataError, match="which no class has"):
        read_back(out, sources(drafts[:1]))


def test_labelme_has_a_background_shape_only_for_a_hole(drafts, out):
    ring = np.ones(SIZE, np.uint8)
    ring[4:20, 4:20], ring[8:12, 8:12] = 0, 1
    write_drafts("labelme", out, [replace(drafts[0], labels=ring)], ["polyp", "tissue"], PALETTE, 1)
    shapes = json.loads((out / "a.json").read_text())["shapes"]
    assert [(shape["label"], len(shape["points"])) for shape in shapes] == [("polyp", 4), ("_background_", 4)]


@pytest.mark.slow
def test_predict_scores_its_own_drafts_as_right(trained_stock, data_root, out, tmp_path):
    model, images = (trained_stock.config, trained_stock.checkpoint), sorted((data_root / "val").iterdir())
    apis.predict(*model, images, tmp_path / "run", outputs=["labels"])
    meta = DATASETS.get(Config.fromfile(model[0]).test_dataloader.dataset.type).METAINFO
    labels = (np.array(Image.open(tmp_path / "run/labels" / image.name)) for image in images)
    drafts = (Draft(image.stem, image, own, None) for image, own in zip(images, labels, strict=True))
    write_drafts("png", out, drafts, meta["classes"], meta["palette"])
    for name, inputs in dict(originals=images, copies=out).items():
        result = apis.predict(*model, inputs, tmp_path / name, labels=out, outputs=[])
        ious = {value for key, value in result.metrics.items() if key.startswith("IoU.")} - {None}
        assert not result.failed and len(ious) == 1 and ious <= {1, 100}


def test_corrections_are_never_overwritten_and_a_failure_leaves_nothing(drafts, out):
    with pytest.raises(DataError, match="is 48×32, but its labels are 32×48"):
        write_drafts("coco", out, [drafts[0], replace(drafts[1], labels=scene(0).T)], CLASSES, PALETTE)
    assert [path.name for path in out.parent.iterdir()] == ["data"]
    write_drafts("png", out, drafts[:1], CLASSES, PALETTE)
    with pytest.raises(DataError, match="may hold corrected labels"):
        write_drafts("png", out, drafts[1:], CLASSES, PALETTE)
    assert_same(read_back(out, sources(drafts)), drafts[:1])
    shutil.rmtree(out)
    drafts[0].source.unlink()
    with pytest.raises(DataError, match="is gone"):
        write_drafts("png", out, drafts, CLASSES, PALETTE)


@pytest.mark.parametrize(
    ("format", "classes", "message"),
    [
        ("yolo", CLASSES, "Choose from png, labelme, coco, cvat"),
        ("cvat", ["a:b", "c"], "cannot hold the class 'a:b'"),
        ("coco", ["bg", "background"], "empty, repeated or unprintable"),
        ("png", list(map(str, range(255))), "1 to 254"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, classes, message, out):
    with pytest.raises(ConfigError, match=message):
        write_drafts(format, out, [], classes, PALETTE)
