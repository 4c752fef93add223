import math

import pytest
import torch
from depth_helpers import NOISY, NYU_CONFIG, QUIET, SIZE, tiny_depth_config, write_depth_scenes
from helpers import VARIANTS, perturb
from mmengine import Config
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.models.decode_heads import SegformerHead
from mmseg.registry import DATASETS, MODELS
from mmseg.structures import SegDataSample
from PIL import Image
from torch.nn.functional import interpolate

from mmseg_vbll.errors import CheckpointError, ConfigError, DataError
from mmseg_vbll.functional import expected_log_likelihood

FIELDS = ("pred_depth_map", "aleatoric_std", "epistemic_std")


def depth_model(head=None, **settings):
    cfg = tiny_depth_config("", "").model
    cfg.update(settings)
    cfg.decode_head.update({"dataset_size": 1000, **(head or {})})
    model = MODELS.build(cfg).eval()
    perturb(model.decode_head.conv_seg, 0.1)
    if hasattr(model.decode_head, "posterior"):
        perturb(model.decode_head.posterior, 0.1)
    return model


def depth_samples(depths):
    return [SegDataSample(gt_depth_map=PixelData(data=depth)) for depth in depths]


def maps(sample):
    return torch.cat([sample.get(name).data for name in FIELDS])


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_maps_are_the_stock_decoders_depth_and_the_spread_of_its_logarithm(variant):
    model, image = depth_model(dict(variant=variant), std_scale=1.5), torch.randn(1, 3, *SIZE)
    head, levels = model.decode_head, model.backbone(image)
    (sample,) = model.predict(image, keep_logits=False)

    def full(values):
        return interpolate(values, SIZE, mode="bilinear")

    depth = full(SegformerHead.forward(head, levels)).exp()
    outputs = head.distribution(head.features(levels)).map(full)
    noise = outputs.noise.mean().expand_as(depth)
    weights = outputs.weight_variance * (1 if variant == "vbll" else noise)
    expected = torch.cat([depth, 1.5 * depth * noise.sqrt(), 1.5 * depth * weights.sqrt()], dim=1)
    torch.testing.assert_close(maps(sample), expected[0], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model(image, mode="tensor").log(), SegformerHead.forward(head, levels))


@torch.no_grad()
def test_windows_padding_flip_and_resizing_are_undone_as_mmseg_does():
    model = depth_model(test_cfg=dict(mode="slide", crop_size=(32, 40), stride=(20, 24)))
    image = torch.randn(1, 3, *SIZE)
    meta = dict(ori_shape=(70, 90), img_padding_size=(0, 5, 0, 3), flip=True, flip_direction="horizontal")
    (sample,) = model.predict(image, [SegDataSample(metainfo=meta)])
    model.decode_head.forward = lambda levels: SegformerHead.forward(model.decode_head, levels)
    (stock,) = model.postprocess_result(model.slide_inference(image, [dict(meta)]), [SegDataSample(metainfo=meta)])
    assert maps(sample).shape == (3, 70, 90)
    torch.testing.assert_close(sample.pred_depth_map.data.log(), stock.pred_depth_map.data, rtol=1e-4, atol=1e-4)


def test_bfloat16_gives_nearly_the_same_float32_maps():
    model, image = depth_model(), torch.randn(1, 3, *SIZE)
    exact = maps(model.predict(image)[0])
    model.bfloat16 = True
    rough = maps(model.predict(image)[0])
    assert not torch.equal(rough, exact)
    torch.testing.assert_close(rough, exact, rtol=0.1, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_masking_invalid_pixels_equals_deleting_them(variant):
    model, images = depth_model(dict(variant=variant)), torch.randn(2, 3, *SIZE)
    depth, head = 1 + 5 * torch.rand(2, 1, *SIZE), model.decode_head
    depth[..., :5] = torch.tensor([0, -1, 10, math.nan, math.inf])
    losses = model.loss(images, depth_samples(depth))
    outputs = head.distribution(head.features(model.extract_feat(images)))
    kept = outputs.map(lambda moment: interpolate(moment, SIZE, mode="bilinear")[..., 5:])
    torch.testing.assert_close(
        losses["decode.loss_bound"], -expected_log_likelihood(kept, depth[..., 5:].log()).mean()
    )
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_batch_without_a_valid_pixel_leaves_only_the_kl_terms():
    losses = depth_model().loss(torch.randn(1, 3, *SIZE), depth_samples(torch.zeros(1, 1, *SIZE)))
    assert losses.pop("decode.loss_bound") == 0
    assert len(losses) == 2 and all(0 < kl < math.inf for kl in losses.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(head=dict(dropout_ratio=0.1)), "dropout_ratio=0.1"),
        (dict(head=dict(num_classes=19)), "one output"),
        (dict(head=dict(loss_decode=dict(type="SiLogLoss"))), "objective of its own"),
        (dict(head=dict(min_depth=20)), "no range"),
        (dict(head=dict(max_depth=300), data_preprocessor=dict(seg_pad_val=255)), "seg_pad_val=0"),
        (dict(std_scale=0), "std_scale"),
        (dict(config_version=99), "Upgrade"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        depth_model(**settings)


def test_a_stock_head_and_samples_without_depth_are_refused():
    head = dict(type="FCNHead", in_channels=8, channels=8, num_classes=3)
    with pytest.raises(ConfigError, match="needs VBLLDepthHead"):
        MODELS.build({**tiny_depth_config("", "").model, "decode_head": head})
    with pytest.raises(DataError, match="LoadDepthAnnotation"):
        depth_model().loss(torch.randn(1, 3, *SIZE), [SegDataSample()])


def test_a_checkpoint_that_does_not_fit_cannot_predict_and_starts_training_only_if_asked():
    model, image = depth_model(), torch.randn(1, 3, *SIZE)
    model.load_state_dict(depth_model(dict(variant="t-vbll")).state_dict(), strict=False)
    with pytest.raises(CheckpointError, match="does not fit"):
        model.predict(image)
    samples = depth_samples(torch.ones(1, 1, *SIZE))
    with pytest.raises(CheckpointError, match="partial_checkpoint"):
        model.loss(image, samples)
    model.partial_checkpoint = True
    model.loss(image, samples)
    assert "epistemic_std" in model.predict(image)[0]


def test_the_runner_trains_saves_and_scores(tmp_path):
    write_depth_scenes(tmp_path)
    runner = Runner.from_cfg(tiny_depth_config(tmp_path, tmp_path / "train"))
    head = runner.train().decode_head
    assert head.dataset_size == 4 * 1000
    decay = {
        p: group["weight_decay"] for group in runner.optim_wrapper.optimizer.param_groups for p in group["params"]
    }
    assert {decay[parameter] for parameter in head.posterior_parameters()} == {0}
    assert decay[head.fusion_conv.conv.weight] > 0

    cfg = tiny_depth_config(tmp_path, tmp_path / "test", load_from=str(tmp_path / "train/iter_4.pth"))
    scores = Runner.from_cfg(cfg).test()
    assert math.isfinite(scores["rmse_log"])
    assert scores["rmse_log"] == runner.val()["rmse_log"]


def test_the_nyu_pipeline_crops_image_and_depth_alike(tmp_path):
    for kind, name, mode, value in [("images", "a_1.jpg", "RGB", 9), ("annotations", "a_1.png", "I;16", 2500)]:
        (tmp_path / kind / "train").mkdir(parents=True)
        Image.new(mode, (640, 480), value).save(tmp_path / kind / "train" / name)
    item = DATASETS.build({**Config.fromfile(NYU_CONFIG).train_dataloader.dataset, "data_root": str(tmp_path)})[0]
    assert item["inputs"].shape == (3, 480, 480)
    torch.testing.assert_close(item["data_samples"].gt_depth_map.data, torch.full((1, 480, 480), 2.5))


def trained_on_scenes(root, steps=400, **head):
    """DepthMetric's scores, and for each valid test pixel its true noise, measured depth and three maps."""
    noise = torch.from_numpy(write_depth_scenes(root, train=256, test=64))
    options = {
        "model.decode_head": head,
        "train_dataloader.batch_size": 8,
        "train_cfg.max_iters": steps,
        "optim_wrapper.optimizer.lr": 0.003,
        "param_scheduler": [dict(type="PolyLR", power=1.0, end=steps, by_epoch=False)],
        "log_level": "WARNING",
    }
    runner = Runner.from_cfg(tiny_depth_config(root, root / "run", **options))
    model = runner.train().eval()
    samples = [sample for batch in runner.test_dataloader for sample in model.test_step(batch)]
    measured = torch.cat([sample.gt_depth_map.data for sample in samples])
    valid = measured > 0
    return runner.test(), noise[valid], measured[valid], *torch.stack([maps(s) for s in samples], dim=1)[:, valid]


@pytest.mark.slow
def test_intervals_cover_nine_pixels_in_ten_on_both_materials(tmp_path):
    scores, noise, measured, depth, aleatoric, epistemic = trained_on_scenes(tmp_path)
    floor = noise.square().mean().sqrt()
    covered = ((measured - depth).abs() < 1.645 * aleatoric.hypot(epistemic)).float()
    print(f"coverage {covered.mean():.3f}, rmse_log {scores['rmse_log']:.4f} against {floor:.4f}")
    assert 0.88 <= covered.mean() <= 0.92
    assert scores["rmse_log"] < 1.1 * floor
    for level in (QUIET, NOISY):
        found = (aleatoric / depth)[noise == level].median()
        print(f"noise {level}: found {found:.4f}, coverage {covered[noise == level].mean():.3f}")
        assert 0.86 <= covered[noise == level].mean() <= 0.94
        # What the small network cannot fit, such as the box's edge, is noise to it too.
        assert 0.95 * level < found < level + 0.015


def _trained_with_width(root, pool, steps, images=8):
    """The checkpoint's model, from this pool of the training scenes, and the test scenes' maps."""
    options = {
        "train_dataloader.dataset.indices": list(range(pool * images, (pool + 1) * images)),
        "train_dataloader.batch_size": 4,
        "val_dataloader.dataset.indices": 8,
        "train_cfg.max_iters": steps,
        "optim_wrapper.optimizer.lr": 0.003,
        "param_scheduler": [dict(type="PolyLR", power=1.0, end=steps, by_epoch=False)],
        "randomness.seed": pool,
        "log_level": "WARNING",
    }
    runner = Runner.from_cfg(tiny_depth_config(root, root / f"run{pool}", **options))
    model = runner.train().eval()
    model.load_state_dict(torch.load(root / f"run{pool}/iter_{steps}.pth", weights_only=True)["state_dict"])
    batches = list(runner.test_dataloader)
    return model, lambda: torch.stack([maps(s) for batch in batches for s in model.test_step(batch)], dim=1)


def test_the_width_moves_variance_between_the_two_maps(tmp_path):
    write_depth_scenes(tmp_path, train=8, test=8)
    model, predict = _trained_with_width(tmp_path, 0, steps=2)
    depth, aleatoric, epistemic = predict()
    model.raw_posterior = True
    raw_depth, raw_aleatoric, raw_epistemic = predict()
    assert torch.equal(depth, raw_depth) and not torch.allclose(epistemic, raw_epistemic, rtol=0.05)
    torch.testing.assert_close(aleatoric.hypot(epistemic), raw_aleatoric.hypot(raw_epistemic))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_epistemic_variance_is_that_of_models_from_other_scenes(tmp_path):
    write_depth_scenes(tmp_path, train=24, test=40)
    trained = [_trained_with_width(tmp_path, pool, steps=300) for pool in range(3)]
    ratios = []
    for raw in (False, True):
        for model, _ in trained:
            model.raw_posterior = raw
        # The first eight scenes set the width.
        depth, _, epistemic = torch.stack([predict()[:, 8:] for _, predict in trained], dim=1)
        ratios.append(float((epistemic / depth).square().mean() / depth.log().var(0).mean()))
    print(f"epistemic variance ÷ truth: {ratios[0]:.2f}, and {ratios[1]:.3f} for the raw posterior")
    assert 1 / 3 < ratios[0] < 3
