"""The `unknown` map: its scale, its terms, and how checkpoints carry it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import REPO, save_image, tiny_config, tiny_model, unformatted_config
from mmengine.runner import Runner
from PIL import Image
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors

from mmseg_vbll.apis import Inferencer
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.models import PatchDistanceScorer, UnknownScorer, scorers


def pixels(count):
    maps = dict(novelty=torch.randn(count).exp())
    return SimpleNamespace(mean=3 * torch.randn(count, 4)), SimpleNamespace(total=torch.rand(count)), maps


def test_a_threshold_is_a_false_alarm_rate():
    scorer = UnknownScorer()
    # Half of the sample is of a kind that is all but absent from the images, as its areas say.
    (logits, prediction, maps), areas = pixels(400_000), torch.tensor([1.0, 1e-9]).repeat(200_000)
    maps["novelty"][1::2] += 5
    scorer.fit(logits, prediction, maps, areas)
    logits, prediction, maps = pixels(400_000)
    unknown = scorer.score_pixels(logits, prediction, maps)["unknown"]
    for threshold in (0.3, 1, 1.3, 2, 3):
        assert float((unknown > threshold).float().mean()) == pytest.approx(10**-threshold, rel=0.2)
    far = scorer.score_pixels(logits, prediction, dict(novelty=maps["novelty"] + 100))["unknown"]
    assert unknown.min() >= 0 and far.min() > 4 and far.std() > 0


def test_equal_scores_give_a_finite_map():
    scorer, logits = UnknownScorer(), SimpleNamespace(mean=torch.ones(50, 3))
    prediction = SimpleNamespace(total=torch.ones(50))
    scorer.fit(logits, prediction, {}, torch.ones(50))
    assert scorer.score_pixels(logits, prediction, {})["unknown"].max() < 0.2


def test_a_term_that_the_config_has_dropped_is_refused():
    scorer, (logits, prediction, maps) = UnknownScorer(), pixels(100)
    scorer.fit(logits, prediction, {name: torch.randn(100) for name in scorers.PATCH_TERMS}, torch.ones(100))
    with pytest.raises(ConfigError, match="needs patch_distance"):
        scorer.score_pixels(logits, prediction, maps)


def test_a_failed_calibration_costs_no_checkpoint(data_root, tmp_path, monkeypatch):
    def run_out_of_memory(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("mmseg_vbll.engine.scorer_updates.sample_outputs", run_out_of_memory)
    Runner.from_cfg(tiny_config(data_root, tmp_path, **{"train_cfg.max_iters": 1})).train()
    assert not any("scorers" in name for name in torch.load(tmp_path / "iter_1.pth")["state_dict"])


def test_a_checkpoint_may_have_the_scale_or_lack_it():
    model, other = tiny_model(), tiny_model()
    without = model.state_dict()
    with pytest.raises(ConfigError, match="no `unknown` map yet"):
        model.add_maps(["unknown"])
    model.unknown_scorer.fit(*pixels(100)[:2], {}, torch.ones(100))
    state, images = model.state_dict(), torch.randn(1, 3, 32, 32)
    other.load_state_dict(state)
    assert torch.equal(other.predict(images)[0].unknown.data, model.predict(images)[0].unknown.data)
    other.load_state_dict(without)
    assert "unknown" not in other.predict(images)[0]
    with pytest.raises(CheckpointError, match="Upgrade"):
        other.load_state_dict(state | {"scorers.UnknownScorer.format_version": torch.tensor(2)})


def test_the_patch_terms_match_their_definitions(monkeypatch):
    monkeypatch.setattr(scorers, "_TEMPERATURE", 1e-4)
    labels, scorer = torch.arange(300) % 3, PatchDistanceScorer()
    train = torch.randn(300, 8) + 4 * torch.eye(8)[labels]
    scorer.fit(train, torch.eye(3)[labels])
    tokens = torch.cat([train[:3] + 0.1, torch.randn(3, 8) + 5 * torch.eye(8)[5:]])
    level = tokens.T.reshape(1, 8, 2, 3)
    maps = scorer.score_window(SimpleNamespace(align_corners=False), [level], SimpleNamespace(mean=level), {})
    distance, variance, energy = (maps[name].flatten().numpy() for name in scorers.PATCH_TERMS)

    nearest = NearestNeighbors(n_neighbors=3, metric="cosine").fit(train).kneighbors(tokens)[0]
    np.testing.assert_allclose(distance, nearest.mean(1), atol=1e-5)
    seen, new = ((rows / rows.norm(dim=1, keepdim=True)).numpy() for rows in (train, tokens))
    precision = seen.T @ seen / 300 + 1e-4 * np.eye(8)
    np.testing.assert_allclose(variance, np.log((new * np.linalg.solve(precision, new.T).T).sum(1)), atol=1e-4)
    assert all(term[3:].mean() > term[:3].mean() for term in (distance, variance, energy))


@pytest.mark.parametrize("ema", [False, True])
def test_training_scales_it_on_the_validation_images(ema, data_root, tmp_path):
    cfg = tiny_config(data_root, tmp_path, custom_hooks=[dict(type="EMAHook", momentum=0.1)] * ema)
    cfg.dump(tmp_path / "config.py")
    Runner.from_cfg(cfg).train()
    model = Inferencer(tmp_path / "config.py", tmp_path / "iter_4.pth")
    masks = [np.asarray(Image.open(path)) for path in sorted((data_root / "valannot").iterdir())]
    unknown = np.stack([maps["unknown"] for maps in model(sorted((data_root / "val").iterdir()))])
    assert (unknown[np.stack(masks) != 11] > 1).mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("track", ["anomaly", "obstacle"])
def test_the_segment_me_if_you_can_configs_score_every_map(track, trained, data_root, tmp_path):
    rng, model, truth, scores = np.random.default_rng(0), Inferencer(trained.config, trained.checkpoint), [], []
    for index in range(3):
        image = rng.integers(256, size=(48, 64, 3), dtype=np.uint8)
        save_image(image, tmp_path / f"images/validation_{index}.png")
        if index:  # Most of the real images have no public mask.
            mask = rng.choice(np.uint8([0, 1, 255]), (48, 64))
            save_image(mask, tmp_path / f"labels_masks/validation_{index}_labels_semantic.png")
            save_image(image, tmp_path / f"labels_masks/validation_{index}_labels_semantic_color.png")
            truth += mask[mask != 255].tolist()
            scores += model(image)["unknown"][mask != 255].tolist()
    cfg = unformatted_config(REPO / f"configs/anomaly/segformer_mit-b0-het-vbll_smiyc-{track}.py")
    cfg.model = tiny_config(data_root, tmp_path).model
    cfg.update(load_from=str(trained.checkpoint), work_dir=str(tmp_path / "work"))
    cfg.visualizer.name = str(tmp_path)
    cfg.test_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.test_dataloader.dataset.data_root = str(tmp_path)
    cfg.test_dataloader.dataset.pipeline[1].scale = (64, 48)
    metrics = Runner.from_cfg(cfg).test()
    assert metrics["unknown.unknown_AP"] == pytest.approx(average_precision_score(truth, scores), abs=2e-3)
