"""Training loops that lock their work folder, and resume without loading past batches."""

import itertools
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch import nn
from torch.utils.data import DataLoader

from mmseg_vbll.engine.work_folder import claim_work_dir


def sampler_of(loader: DataLoader) -> Any:
    """Return the sampler that gives the indices, also from inside a batch sampler."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


@LOOPS.register_module()
class SafeEpochBasedTrainLoop(EpochBasedTrainLoop):
    """An EpochBasedTrainLoop that refuses to share its work folder with another run."""

    def run(self) -> nn.Module:
        with claim_work_dir(self.runner):
            return super().run()


@LOOPS.register_module()
class SafeIterBasedTrainLoop(IterBasedTrainLoop):
    """An IterBasedTrainLoop that refuses to share its work folder, and resumes at once from any step."""

    def run(self) -> nn.Module:
        # mmengine's `run` loads and discards every past batch, with no way to override only that part.
        with claim_work_dir(self.runner):
            self.runner.call_hook("before_train")
            self.runner.call_hook("before_train_epoch")
            if 0 < self.iter < self.max_iters:
                self._advance_sampler()
            while self.iter < self.max_iters and not self.stop_training:
                self.runner.model.train()
                self.run_iter(next(self.dataloader_iterator))
                self._decide_current_val_interval()
                due = self.iter % self.val_interval == 0 or self.iter == self.max_iters
                if self.runner.val_loop is not None and self.iter >= self.val_begin and due:
                    self.runner.val_loop.run()
            self.runner.call_hook("after_train_epoch")
            self.runner.call_hook("after_train")
        return self.runner.model

    def _advance_sampler(self) -> None:
        """Move an InfiniteSampler to the next unused index, and any other sampler to the start of the epoch."""
        sampler, epoch = sampler_of(self.dataloader), 0
        if isinstance(sampler, InfiniteSampler):
            used = self.iter * getattr(self.dataloader.batch_sampler, "batch_size", 1)
            sampler.indices = itertools.islice(sampler._indices_of_rank(), used, None)
        elif hasattr(sampler, "set_epoch"):
            epoch = self.iter // len(self.dataloader)
            sampler.set_epoch(epoch)
        # The old iterator's workers have already prefetched the first batches.
        self.dataloader_iterator: Any = type(self.dataloader_iterator)(self.dataloader)
        self.dataloader_iterator._epoch = epoch
