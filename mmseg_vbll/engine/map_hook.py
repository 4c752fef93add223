"""Export the maps while mmengine validates or tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmcv
from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from mmseg.structures import SegDataSample

from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.datasets.transforms import image_format_of
from mmseg_vbll.datasets.wrappers import unwrap_datasets
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.arrays import to_block
from mmseg_vbll.inference.config_masks import stored_mask_spec
from mmseg_vbll.inference.sources import ImageSource, open_image
from mmseg_vbll.io.geotiff import Grid
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.models import UncertaintyDepthEstimator
from mmseg_vbll.models.blocks import TensorBlock
from mmseg_vbll.models.geometry import check_geometry
from mmseg_vbll.models.scorers import held_out_of
from mmseg_vbll.runs.continuing import claim
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.image_files import ImageRecord
from mmseg_vbll.runs.image_writer import RunImage
from mmseg_vbll.runs.names import keep_earlier_names, output_names
from mmseg_vbll.runs.spec import RunSpec


def _spread(count: int, limit: int | None) -> list[int]:
    """At most `limit` indices below `count`, evenly spaced."""
    chosen = count if limit is None else min(limit, count)
    return [index * count // chosen for index in range(chosen)]


def _image_format_of(dataset: Any) -> ImageFormat:
    pipeline = getattr(unwrap_datasets(dataset)[0], "pipeline", None)
    return image_format_of(getattr(pipeline, "transforms", ()))


@HOOKS.register_module()
class UncertaintyMapHook(Hook):
    """Writes the output layout to `<out_dir>/test`, and to `<out_dir>/val/iter_<step>` in training.

    Args:
        out_dir: by default `uncertainty` in the run's log folder.
        val_images: how many images to write at each validation, evenly spaced; None for all.
        test_images: the same for a test.
        backend_images: how many of the panels also go to the visualisation backends.
        probs: whether the maps include the K×H×W probabilities.
    """

    def __init__(
        self,
        out_dir: str | None = None,
        val_images: int | None = 8,
        test_images: int | None = None,
        backend_images: int = 8,
        probs: bool = False,
    ) -> None:
        self.out_dir, self.probs = out_dir, probs
        self._counts = dict(val=val_images, test=test_images)
        self._backend_images = backend_images
        for name, count in dict(
            val_images=val_images, test_images=test_images, backend_images=backend_images
        ).items():
            if count is not None and count < 0:
                raise ConfigError(f"UncertaintyMapHook has {name}={count}. Give 0 or more.")

    def before_val_epoch(self, runner: Runner) -> None:
        self._start(runner, "val", runner.val_dataloader.dataset, f"val/iter_{runner.iter}")

    def before_test_epoch(self, runner: Runner) -> None:
        self._start(runner, "test", runner.test_dataloader.dataset, "test")

    def _start(self, runner: Runner, mode: str, dataset: Any, subfolder: str) -> None:
        for settings in plain_datasets((runner.cfg.get(f"{mode}_dataloader") or {}).get("dataset", {})):
            check_geometry(settings.get("pipeline"), runner.cfg.filename)
        paths = [Path(dataset.get_data_info(index)["img_path"]) for index in range(len(dataset))]
        names = keep_earlier_names(output_names(paths), {})
        self._pending = {paths[index]: names[paths[index]] for index in _spread(len(paths), self._counts[mode])}
        self._records: list[ImageRecord] = []
        self._dataset_length, self._seen = len(paths), 0

        root = Path(self.out_dir or Path(runner.log_dir) / "uncertainty") / subfolder
        settings = dict(command=mode, config=runner.cfg.filename, checkpoint=runner.cfg.get("load_from"))
        if mode == "val":
            settings |= dict(checkpoint=None, step=runner.iter)
        is_depth = any(isinstance(module, UncertaintyDepthEstimator) for module in runner.model.modules())
        meta = {} if is_depth else dataset.metainfo
        spec = RunSpec.of(
            meta,
            probs=self.probs,
            settings=settings,
            image_format=_image_format_of(dataset),
            masks=stored_mask_spec(runner.cfg, meta, {}) if meta.get("classes") else {},
            raw_posterior=not any(getattr(module, "has_width", False) for module in runner.model.modules()),
            held_out=held_out_of(runner.model),
        )
        self._folder = RunFolder(root, spec)
        if self._pending and is_main_process():
            claim(self._folder, self._pending, overwrite=True)
        barrier()

    def _open(self, runner: Runner, path: Path) -> tuple[ImageSource | None, Grid | None]:
        try:
            source = open_image(path, self._folder.spec.image_format)
        except DataError:
            # Only the config's own loader can read it, such as an array or a file in an object store.
            return None, None
        try:
            return source, source.grid()
        except DataError as error:
            runner.logger.warning(f"No GeoTIFF is written. {error}")
            return source, None

    def _write(self, runner: Runner, name: str, sample: SegDataSample) -> None:
        path, block = str(sample.img_path), TensorBlock.of_sample(sample)
        source, grid = self._open(runner, Path(path))
        picture, valid = (source.picture(), source.valid(block.rows, block.columns)) if source else (None, None)
        mask = sample.gt_sem_seg.data if "gt_sem_seg" in sample else None
        with self._folder.writer(
            name, RunImage(path, (block.rows.stop, block.columns.stop), picture, grid)
        ) as writer:
            writer.add(to_block(block, path, valid, self.probs, mask))
        self._records.append(writer.record)

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Sequence[SegDataSample] = (),
        mode: str = "train",
    ) -> None:
        if mode == "train":
            return
        for sample in outputs:
            # The sampler deals images to the ranks in turn, and repeats the first ones to even them out.
            is_repeat = self._seen * runner.world_size + runner.rank >= self._dataset_length
            self._seen += 1
            name = None if is_repeat else self._pending.pop(Path(sample.img_path), None)
            if name is not None:
                self._write(runner, name, sample)

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        if mode == "train":
            return
        everyone = [record for records in all_gather_object(self._records) for record in records]
        if not everyone:
            return
        limits = self._folder.limits_for(everyone)
        shown = _spread(len(self._records), self._backend_images)
        for index, record in enumerate(self._records):
            self._folder.write_panel(record.name, limits)
            if index in shown:
                panel = mmcv.imread(self._folder.files(record.name).path("panels"), channel_order="rgb")
                # The local backend uses the name as a file name.
                tag = f"{mode}_uncertainty_{record.name.replace('/', '_')}"
                runner.visualizer.add_image(tag, panel, step=runner.iter if mode == "val" else 0)
        barrier()
        if is_main_process():
            if warning := self._folder.finish(everyone, {}, limits).warning:
                runner.logger.warning(warning)
            runner.logger.info(f"Uncertainty maps of {len(everyone)} images: {self._folder.root / 'index.html'}")
