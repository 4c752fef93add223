"""The protocol of table 3: last layers on a frozen timm backbone, with some classes never seen in training."""

import argparse
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from experiments.classification import PRIORS, scores
from experiments.networks import NAMES, BayesianClassifier, PlainClassifier
from experiments.side_by_side import train_side_by_side
from experiments.tables import report, summary
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from tqdm import tqdm

#: Factors on the paper's `prior_scale`s, for validation to choose from.
WIDENINGS = (1, 10, 100)
CHECK_EPOCHS = 10


def write_digits(folder: Path) -> None:
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255 / 16).astype(np.uint8)).save(folder / str(label) / f"{index}.png")


@torch.no_grad()
def extract(images: ImageFolder, name: str, pretrained: bool, size: int | None) -> Tensor:
    """The backbone's pooled features, under its own preprocessing."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backbone = timm.create_model(name, pretrained=pretrained, num_classes=0).eval().to(device)
    settings = timm.data.resolve_model_data_config(backbone) | (dict(input_size=(3, size, size)) if size else {})
    images.transform = timm.data.create_transform(**settings)
    batches = tqdm(torch.utils.data.DataLoader(images, batch_size=32), desc="Features")
    return torch.cat([backbone(batch.to(device)).cpu() for batch, _ in batches])


def train(networks: list[Any], features: Tensor, labels: Tensor, splits: list[Any], epochs: int) -> Tensor:
    """Leave each network at the epoch with its best validation NLL, and return those NLLs."""
    rows = torch.stack([split[0] for split in splits])
    best = [(math.inf, network.state_dict()) for network in networks]
    for epoch in train_side_by_side(
        networks,
        features[rows],
        labels[rows],
        epochs=epochs,
        batch_size=128,
        learning_rate=1e-3,
        weight_decay=0.0,
        compiled=False,
    ):
        if epoch % CHECK_EPOCHS and epoch < epochs:
            continue
        for index, (network, (_, val, _)) in enumerate(zip(networks, splits, strict=True)):
            with torch.no_grad():
                nll = -float(network.predictive(features[val]).log_prob(labels[val]).mean())
            if nll < best[index][0]:
                best[index] = nll, {name: values.clone() for name, values in network.state_dict().items()}
    for network, (_, state) in zip(networks, best, strict=True):
        network.load_state_dict(state)
    return torch.tensor([nll for nll, _ in best])


@torch.no_grad()
def network_scores(network: Any, features: Tensor, labels: Tensor, unseen: Tensor) -> list[float]:
    return scores(network.predictive(features).logits, labels, network.predictive(unseen).logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="?", help="a folder for each class; default: sklearn's digits")
    parser.add_argument("--held-out", nargs="+", required=True, help="the classes that are never trained on")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, help="the side of the input, in place of the backbone's own")
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false", help="download nothing")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--epochs", type=int, default=300, help="the most for a Bayesian layer; the probe gets five times as many"
    )
    options = parser.parse_args()
    if options.images is None:
        options.images = options.work_dir / "digits"
        write_digits(options.images)
    images = ImageFolder(options.images)
    kept = [name for name in images.classes if name not in options.held_out]
    if not set(options.held_out) <= set(images.classes) or len(kept) < 2:
        parser.error(f"--held-out must name some of {', '.join(images.classes)}, and leave two or more.")

    torch.manual_seed(0)
    features = extract(images, options.backbone, options.pretrained, options.size)
    labels = torch.tensor([kept.index(name) if name in kept else -1 for name in images.classes])[images.targets]
    known, unseen, width = labels.ge(0).nonzero()[:, 0], features[labels < 0], features.shape[1]
    edges = [round(share * len(known)) for share in (0.6, 0.8)]
    splits = [known[torch.randperm(len(known))].tensor_split(edges) for _ in range(options.seeds)]

    probes = [PlainClassifier(nn.Identity(), width, len(kept)) for _ in splits]
    # The probes start from nothing, and the Bayesian layers from them.
    train(probes, features, labels, splits, 5 * options.epochs)
    models: dict[str, list[Any]] = {"Softmax": probes}
    for variant, name in NAMES.items():
        networks = []
        for factor, probe in itertools.product(WIDENINGS, probes):
            priors = PRIORS[variant] | dict(prior_scale=factor * PRIORS[variant]["prior_scale"])
            networks.append(BayesianClassifier(nn.Identity(), width, len(kept), edges[0], variant, **priors))
            networks[-1].last.mean.load_state_dict(probe.last.state_dict())
        nll = train(networks, features, labels, splits * len(WIDENINGS), options.epochs).view(len(WIDENINGS), -1)
        models[name] = networks[: len(splits)]
        models[f"{name}, prior chosen"] = [
            networks[row * len(splits) + seed] for seed, row in enumerate(nll.argmin(0))
        ]

    rows = [["Last layer", "Accuracy", "ECE", "NLL", "AUROC"]]
    for name, networks in models.items():
        pairs = zip(networks, splits, strict=True)
        accuracy, *rest = zip(
            *(network_scores(net, features[test], labels[test], unseen) for net, (*_, test) in pairs), strict=True
        )
        rows.append([name, summary(accuracy, 1), *(summary(column, 3) for column in rest)])
    report(rows, options.work_dir / "frozen_features.md")


if __name__ == "__main__":
    main()
