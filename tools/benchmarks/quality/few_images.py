"""Models from a few images: `init --backbone dinov2-small` and `fit`, against a ResNet-18 trained for as long."""

import copy
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll import apis
from mmseg_vbll.fitting import frozen_network
from mmseg_vbll.fitting.feature_cache import cached_features
from quality import baselines
from quality.networks import Network, cached
from quality.scoring import Files, Table, load_frames, predicted_by, score

_TRIAL_STEPS = 12


class _Clock(Hook):
    def __init__(self) -> None:
        self.times: list[float] = []

    def before_train_iter(self, runner: Runner, **kwargs: Any) -> None:
        self.times.append(time.process_time())


@dataclass(frozen=True)
class Task:
    """Images to choose from, images to test on, and the masks' void value."""

    name: str
    classes: Sequence[str]
    train: Files
    test: Files
    work: Path
    void: int = 255

    def _init(self, count: int, name: str, **options: Any) -> Path:
        """The config of `count` evenly spaced images, of which `init` holds out a fifth."""
        root = self.work / self.name / f"few_{count}"
        for index in range(count):
            for kind, file in zip(("images", "masks"), self.train[index * len(self.train) // count], strict=True):
                (root / "data" / kind).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, root / "data" / kind / file.name)
        classes = [f"{label}={value}" for value, label in enumerate(self.classes)]
        options |= dict(classes=classes, void=[self.void], hardware="cpu", overwrite=True)
        return apis.init(root / "data", root / f"{name}.py", **options).config

    def _score(self, network: Network, method: Any = predicted_by) -> dict[str, float]:
        model = network.load()
        frames = load_frames(model, Config.fromfile(network.config), self.test)
        with cached_features(self.work / "tokens"):
            return score(method(model), frames, self.classes, ignore_index=self.void)

    def frozen(self) -> dict[str, Any]:
        """The fit's CPU time, its scores, and those of the plain last layer."""

        def compute() -> dict[str, Any]:
            config, plain = self._init(20, "frozen", backbone="dinov2-small"), {}
            fit_last_layer = frozen_network.fit_last_layer

            def keep_plain_layer(head: Any, *args: Any, **kwargs: Any) -> None:
                plain.update(copy.deepcopy(head.conv_seg.state_dict()))
                fit_last_layer(head, *args, **kwargs)

            start = time.process_time()
            with (
                mock.patch.object(frozen_network, "fit_last_layer", keep_plain_layer),
                # A timed fit starts with no features.
                tempfile.TemporaryDirectory() as empty,
                cached_features(Path(empty)),
            ):
                result = apis.fit(config, None, config.with_suffix(""), overwrite=True)
            seconds, network = time.process_time() - start, Network(result.config, result.checkpoint)

            def plain_layer(model: Any) -> baselines.Method:
                model.decode_head.conv_seg.load_state_dict(plain)
                return baselines.softmax(model)

            found = dict(seconds=seconds, effective_pixels=result.effective_pixels, bayesian=self._score(network))
            return found | dict(plain=self._score(network, plain_layer))

        found: dict[str, Any] = cached(self.work / self.name / "scores" / "few_20.json", compute)
        return found

    def _train(self, steps: int) -> tuple[Network, float]:
        """Returns the CPU time of the steps alone."""
        config = self._init(20, "resnet", backbone="resnet18", steps=steps)
        cfg, folder = Config.fromfile(config), config.with_suffix("") / str(steps)
        cfg.update(work_dir=str(folder), visualizer=dict(type="Visualizer", name=str(folder)))
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
        cfg.default_hooks.checkpoint.interval = steps
        runner = Runner.from_cfg(cfg)
        clock = _Clock()
        runner.register_hook(clock)
        runner.train()
        times = clock.times
        return Network(config, folder / f"iter_{steps}.pth"), (times[-1] - times[1]) * steps / (steps - 2)

    def resnet(self) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            steps = round(_TRIAL_STEPS * self.frozen()["seconds"] / self._train(_TRIAL_STEPS)[1])
            network, seconds = self._train(steps)
            return dict(steps=steps, seconds=seconds, scores=self._score(network))

        found: dict[str, Any] = cached(self.work / self.name / "scores" / "few_resnet.json", compute)
        return found


def few_image_tables(tasks: Sequence[Task]) -> list[Table]:
    quality = [["20 images of", "Model", "mIoU", "Dice", "NLL", "ECE", "Error AUROC", "CPU seconds"]]
    for task in tasks:
        frozen, resnet = task.frozen(), task.resnet()
        for name, run, seconds in (
            (f"ResNet-18, {resnet['steps']} steps", resnet["scores"], f"{resnet['seconds']:.0f}"),
            ("Frozen, plain last layer", frozen["plain"], ""),
            ("Frozen, Het-VBLL", frozen["bayesian"], f"{frozen['seconds']:.0f}"),
        ):
            dice = f"{run['Dice']:.3f}" if len(task.classes) == 2 else ""
            others = (f"{run[key]:.3f}" for key in ("NLL", "ECE", "total.error_AUROC"))
            quality.append(
                [task.name * name.startswith("ResNet"), name, f"{run['mIoU']:.1f}", dice, *others, seconds]
            )
    return [quality]
