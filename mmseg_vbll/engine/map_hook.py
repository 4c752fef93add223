"""Export the maps while mmengine validates or tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from mmseg.structures import SegDataSample

from mmseg_vbll.datasets.transforms import image_loader
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models import UncertaintyDepthEstimator
from mmseg_vbll.outputs.folder import OutputFolder, limits_of
from mmseg_vbll.outputs.image_result import ImageRecord
from mmseg_vbll.outputs.names import output_names


def _spread(count: int, limit: int | None) -> list[int]:
    """At most `limit` indices below `count`, evenly spaced."""
    chosen = count if limit is None else min(limit, count)
    return [index * count // chosen for index in range(chosen)]


def _range_of(dataset: Any) -> Sequence[float] | None:
    while not hasattr(dataset, "pipeline") and (hasattr(dataset, "dataset") or hasattr(dataset, "datasets")):
        dataset = dataset.dataset if hasattr(dataset, "dataset") else dataset.datasets[0]
    loader = image_loader(getattr(getattr(dataset, "pipeline", None), "transforms", ()))
    return loader and loader.value_range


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
        self._limits = dict(val=val_images, test=test_images)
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
        paths = [Path(dataset.get_data_info(index)["img_path"]) for index in range(len(dataset))]
        names = output_names(paths)
        self._pending = {paths[index]: names[paths[index]] for index in _spread(len(paths), self._limits[mode])}
        self._records: list[ImageRecord] = []
        self._dataset_length, self._seen = len(paths), 0

        root = Path(self.out_dir or Path(runner.log_dir) / "uncertainty") / subfolder
        settings = dict(command=mode, config=runner.cfg.filename, checkpoint=runner.cfg.get("load_from"))
        if mode == "val":
            settings |= dict(checkpoint=None, step=runner.iter)
        is_depth = any(isinstance(module, UncertaintyDepthEstimator) for module in runner.model.modules())
        meta = {} if is_depth else dataset.metainfo
        self._folder = OutputFolder(root, meta, settings, probs=self.probs, value_range=_range_of(dataset))
        if self._pending and is_main_process():
            self._folder.files.claim({name: str(path) for path, name in self._pending.items()}, overwrite=True)
        barrier()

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
                self._records.append(self._folder.write(name, sample))

    def _after_epoch(self, runner: Runner, mode: str = "train") -> None:
        if mode == "train":
            return
        everyone = [record for records in all_gather_object(self._records) for record in records]
        if not everyone:
            return
        limits = limits_of(everyone)
        shown = _spread(len(self._records), self._backend_images)
        for index, record in enumerate(self._records):
            panel = self._folder.write_panel(record.name, limits)
            if index in shown:
                # The local backend uses the name as a file name.
                tag = f"{mode}_uncertainty_{record.name.replace('/', '_')}"
                runner.visualizer.add_image(tag, panel, step=runner.iter if mode == "val" else 0)
        barrier()
        if is_main_process():
            self._folder.finish(everyone, {}, limits)
            runner.logger.info(f"Uncertainty maps of {len(everyone)} images: {self._folder.root / 'index.html'}")
