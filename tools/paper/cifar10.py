"""Table 3: last layers on a small residual network that is overconfident. A stopped run resumes."""

import argparse
import copy
import functools
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from experiments.classification import PRIORS, scores
from experiments.networks import NAMES, BayesianClassifier, PlainClassifier
from experiments.tables import cached, report, summary
from experiments.training import train
from laplace import Laplace
from scipy.optimize import minimize_scalar
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

Block = tuple[Tensor, Tensor]
CHANNELS, SHIFT, BATCH = (32, 64, 128, 256), 4, 128
#: A frozen network's features are computed once, for so many augmented copies of each image.
COPIES = 8
WARM_UP_EPOCHS = 2
#: The softmax is the control: it tells the effect of a layer from that of training a new one.
LAYERS = {"softmax": "Softmax", **NAMES}
FROZEN_LAYERS = LAYERS | {"het-default": "Het-VBLL with its default priors"}


def read_images(folder: Path, held_out: list[str], device: str) -> Block:
    """Images, and labels that count the other classes from 0. The `held_out` ones get −1."""
    images = ImageFolder(folder)
    kept = [name for name in images.classes if name not in held_out]
    if not set(held_out) <= set(images.classes) or len(kept) < 2:
        raise SystemExit(f"--held-out must name some of {folder}'s {', '.join(images.classes)}, and leave two.")
    labels = torch.tensor([kept.index(name) if name in kept else -1 for name in images.classes])[images.targets]
    pixels = torch.from_numpy(np.stack([image for image, _ in images])).to(device)
    return pixels.permute(0, 3, 1, 2) / 64 - 2, labels.to(device)


def augmented(images: Tensor) -> Tensor:
    """Each image shifted by up to 4 pixels, and half of them mirrored."""
    count, side, device = len(images), images.shape[-1], images.device
    rows, columns = torch.randint(2 * SHIFT + 1, (2, count, 1), device=device) + torch.arange(side, device=device)
    columns = columns.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1))
    padded, each = pad(images, (SHIFT,) * 4), torch.arange(count, device=device)
    return padded[each[:, None, None], :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


class ResidualNetwork(ResNet):
    """A ResNet-10 of half the width, whose stem is one 3×3 convolution."""

    def __init__(self, stride: int, bfloat16: bool) -> None:
        super().__init__(BasicBlock, (1, 1, 1, 1), channels=CHANNELS, num_classes=0)
        self.conv1, self.maxpool = nn.Conv2d(3, 64, 3, stride, padding=1, bias=False), nn.Identity()
        self.bfloat16 = bfloat16
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            maps = self.forward_features(images)
        return maps.float().mean((2, 3))


def classifier(layer: str, hidden: nn.Module, labels: Tensor) -> Any:
    classes = int(labels.max()) + 1
    if layer == "softmax":
        return PlainClassifier(hidden, CHANNELS[-1], classes)
    variant, priors = ("het-vbll", {}) if layer == "het-default" else (layer, PRIORS[layer])
    return BayesianClassifier(hidden, CHANNELS[-1], classes, len(labels), variant, **priors)


@torch.no_grad()
def features_of(hidden: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([hidden(part) for part in images.split(4 * BATCH)]).cpu()


def temperature(logits: Tensor, labels: Tensor) -> float:
    return minimize_scalar(lambda value: float(cross_entropy(logits / value, labels)), bounds=(0.1, 20)).x


def last_layer_laplace(last: nn.Linear, seen: Block, val: Block) -> Any:
    """A Kronecker-factored posterior with the probit link, and the prior with the least NLL on `val`."""
    laplace = Laplace(nn.Sequential(nn.Identity(), last), "classification", "last_layer", "kron")
    laplace.fit(DataLoader(TensorDataset(*seen), 4 * BATCH))

    def nll(log_precision: float) -> float:
        laplace.prior_precision = 10.0 ** float(log_precision)
        return float(cross_entropy(laplace(val[0]).log(), val[1]))

    nll(minimize_scalar(nll, bounds=(-4, 4), options=dict(xatol=0.05)).x)
    return laplace


def run_seed(seed: int, known: Block, test: Block, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Each row's scores on `test` and on `val`, a tenth of the training images that no network trains on."""
    torch.manual_seed(seed)
    order = torch.randperm(len(known[1]))
    val, (images, labels) = ((known[0][rows], known[1][rows]) for rows in order.tensor_split([len(order) // 10]))
    fit = functools.partial(train, count=len(labels), batch_size=BATCH, weight_decay=1e-2)
    val_labels, test_labels, cpu_labels, results = val[1].cpu(), test[1].cpu(), labels.cpu(), {}

    def batch(rows: Tensor) -> Block:
        return augmented(images[rows]), labels[rows]

    @torch.no_grad()
    def score(name: str, hidden: nn.Module, log_probs: Any) -> None:
        on_test, on_val = (log_probs(features_of(hidden, part)) for part in (test[0], val[0]))
        is_known = test_labels >= 0
        row = scores(on_test[is_known], test_labels[is_known], on_test[~is_known])
        results[name] = dict(test=row, val_nll=float(cross_entropy(on_val, val_labels)))

    def score_layer(name: str, hidden: nn.Module, network: Any) -> None:
        network.hidden = nn.Identity()
        score(name, hidden, lambda features: network.cpu().predictive(features).logits)

    plain = classifier("softmax", ResidualNetwork(options.stride, options.bfloat16), labels).to(images.device)
    fit(plain, batch, epochs=options.epochs, checkpoint=folder / f"plain_{seed}.pth")
    hidden = plain.hidden
    score_layer("Plain", hidden, plain)
    val_features = features_of(hidden, val[0])
    divisor = temperature(plain.last(val_features).detach(), val_labels)
    score("Temperature scaling", hidden, lambda features: (plain.last(features) / divisor).log_softmax(1))
    torch.manual_seed(seed)
    copies = torch.stack([features_of(hidden, augmented(images)) for _ in range(COPIES)])
    laplace = last_layer_laplace(plain.last, (copies[0], cpu_labels), (val_features, val_labels))
    score("Last-layer Laplace", hidden, lambda features: laplace(features).clamp(min=1e-30).log())

    def frozen_batch(rows: Tensor) -> Block:
        return copies[torch.randint(COPIES, rows.shape), rows], cpu_labels[rows]

    for layer, name in FROZEN_LAYERS.items():
        torch.manual_seed(seed)
        network = classifier(layer, nn.Identity(), labels)
        fit(network, frozen_batch, epochs=options.frozen_epochs, checkpoint=folder / f"frozen_{layer}_{seed}.pth")
        score_layer(f"{name}, frozen", hidden, network)
    for layer, name in LAYERS.items():
        torch.manual_seed(seed)
        network = classifier(layer, copy.deepcopy(hidden), labels).to(images.device)
        path = folder / f"tuned_{layer}_{seed}.pth"
        fit(network, batch, epochs=options.tuned_epochs, frozen_epochs=WARM_UP_EPOCHS, checkpoint=path)
        score_layer(f"{name}, fine-tuned", network.hidden, network)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds `train` and `test`, each with a folder for each class")
    parser.add_argument("--held-out", nargs="+", default=["horse", "truck"], help="classes never trained on")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0, help="to share the seeds out between processes")
    parser.add_argument("--epochs", type=int, default=160, help="of the plain network")
    parser.add_argument("--frozen-epochs", type=int, default=30)
    parser.add_argument("--tuned-epochs", type=int, default=12)
    parser.add_argument("--stride", type=int, default=1, help="of the stem; 2 takes a quarter of the time")
    parser.add_argument("--bfloat16", action="store_true", help="faster on processors that have it")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    (images, labels), test = (
        read_images(options.images / part, options.held_out, options.device) for part in ("train", "test")
    )
    known = images[labels >= 0], labels[labels >= 0]

    settings = [*sorted(options.held_out), options.epochs, options.frozen_epochs, options.tuned_epochs]
    settings += [options.stride, "bfloat16" if options.bfloat16 else "float32"]
    # So that other images do not resume this run.
    settings += [joblib.hash([part.cpu().numpy() for part in (*known, *test)])[:8]]
    folder = options.work_dir / "_".join(map(str, ["cifar10", *settings]))
    seeds = [
        cached(folder / f"{seed}.json", functools.partial(run_seed, seed, known, test, folder, options))
        for seed in range(options.first_seed, options.first_seed + options.seeds)
    ]
    rows = [["Last layer", "Accuracy", "ECE", "NLL", "NLL against plain", "AUROC"]]
    plain = np.mean([seed["Plain"]["test"][2] for seed in seeds])
    for name in seeds[0]:
        accuracy, ece, nll, auroc = zip(*(seed[name]["test"] for seed in seeds), strict=True)
        change = f"{np.mean(nll) / plain - 1:+.0%}".replace("-", "−") if name != "Plain" else ""
        rows.append([name, summary(accuracy, 1), summary(ece, 3), summary(nll, 3), change, summary(auroc, 3)])
    report(rows, options.work_dir / "cifar10.md")


if __name__ == "__main__":
    main()
