import pickle

import numpy as np
import pytest
import torch
from helpers import tiny_config
from mmengine.runner import Runner
from mmseg.evaluation import IoUMetric
from sklearn import metrics as sk
from torchmetrics.functional.classification import binary_calibration_error

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation import UncertaintyMetric, blocks
from mmseg_vbll.evaluation.scores import sample_calibration_error
from mmseg_vbll.evaluation.state import BINS, bin_of

K, UNKNOWN, SIZE = 4, 9, (50, 62)


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setitem(blocks._BLOCK_LOGITS, "cpu", K * 62 * 22)


def make_sample(bayesian=True, size=SIZE):
    """An overconfident model on blocky images, with epistemic values near 1e-6."""
    coarse = 2 * torch.randn(K, size[0] // 4 + 1, size[1] // 4 + 1)
    truth = coarse.repeat_interleave(4, 1).repeat_interleave(4, 2)[:, : size[0], : size[1]] + torch.randn(K, *size)
    labels = torch.distributions.Categorical(logits=truth.movedim(0, -1)).sample()
    labels[torch.rand(size) < 0.1] = 255
    labels[:6] = UNKNOWN
    logits = 1.5 * truth * torch.where(labels == UNKNOWN, 0.5, 1.0) - 3
    fields = dict(seg_logits=logits, pred_sem_seg=logits.argmax(0)[None], gt_sem_seg=labels[None])
    if bayesian:
        total = torch.special.entr(logits.softmax(0)).sum(0)[None]
        epistemic = 1e-6 * total * torch.randn(size).exp()
        fields |= dict(total_entropy=total, aleatoric_entropy=total - epistemic, epistemic_entropy=epistemic)
        fields["confidence"] = logits.softmax(0).amax(0)[None]
    return {name: dict(data=values) for name, values in fields.items()}


def make_metric(kind=UncertaintyMetric, classes=K, **settings):
    metric = kind(**settings)
    metric.dataset_meta = dict(classes=list("abcd")[:classes])
    return metric


def score(samples, **settings):
    metric = make_metric(**settings)
    metric.process({}, samples)
    return metric.evaluate(len(samples))


def stacked(samples, field):
    return torch.stack([sample[field]["data"] for sample in samples]).movedim(1, -1).squeeze(-1).numpy()


def area_under_running_mean(losses, order):
    return (losses[order].cumsum() / np.arange(1, len(losses) + 1)).mean()


@pytest.fixture
def case():
    samples = [make_sample() for _ in range(5)]
    labels = stacked(samples, "gt_sem_seg")
    probs = torch.from_numpy(stacked(samples, "seg_logits")).double().softmax(-1).numpy()
    return samples, score(samples, unknown_ids=[UNKNOWN]), labels, probs


def test_bins_keep_the_order_of_any_floats():
    values = torch.cat(
        [torch.randn(5000) * 10 ** (60 * torch.rand(5000) - 30), torch.tensor([0.0, -0.0, 3e38, -3e38])]
    )
    bins = bin_of(values.sort().values)
    assert (bins.diff() >= 0).all() and bins.min() >= 0 and bins.max() < BINS
    assert (bin_of(values * 1.002) != bin_of(values))[:5000].all()


def test_calibration_matches_scikit_learn_and_torchmetrics(case):
    _, ours, labels, probs = case
    labels, probs = labels[labels < K], probs[labels < K]
    confidence, predicted = probs.max(1), probs.argmax(1)
    correct = predicted == labels

    def ece(chosen):
        return float(
            binary_calibration_error(torch.tensor(confidence[chosen]), torch.tensor(correct[chosen]).long(), 15)
        )

    groups = np.array_split(confidence.argsort(), 15)
    expected = dict(
        NLL=sk.log_loss(labels, probs),
        Brier=sk.brier_score_loss(labels, probs),
        ECE=ece(slice(None)),
        ECE_per_class=np.mean([ece(predicted == index) for index in range(K)]),
        ECE_equal_count=np.mean([abs(confidence[group].mean() - correct[group].mean()) for group in groups]),
    )
    assert expected["ECE"] > 0.03
    assert sample_calibration_error(correct, confidence) == pytest.approx(expected["ECE"])
    assert sample_calibration_error(correct, confidence, predicted == 1) == pytest.approx(ece(predicted == 1))
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["total", "epistemic", "confidence"])
def test_map_scores_match_scikit_learn_and_sorting(case, name):
    samples, ours, labels, probs = case
    values = 1 - probs.max(-1) if name == "confidence" else stacked(samples, f"{name}_entropy")
    known, scored = labels < K, labels != 255
    wrong = (probs.argmax(-1) != labels)[known]
    brier = ((probs[known] - np.eye(K)[labels[known]]) ** 2).sum(1)
    order = values[known].argsort()
    false_rate, true_rate, _ = sk.roc_curve(labels[scored] == UNKNOWN, values[scored], drop_intermediate=False)

    patches = []
    for image, top, left in np.ndindex(5, 13, 16):
        patch = np.s_[image, 4 * top : 4 * top + 4, 4 * left : 4 * left + 4]
        if known[patch].any():
            accuracy = (probs[patch].argmax(-1) == labels[patch])[known[patch]].mean()
            patches.append((accuracy > 0.5, values[patch][known[patch]].mean()))
    accurate, uncertainty = np.array(patches).T

    expected = dict(
        error_AUROC=sk.roc_auc_score(wrong, values[known]),
        error_AP=sk.average_precision_score(wrong, values[known]),
        AURC=area_under_running_mean(wrong, order),
        AUSE=(area_under_running_mean(brier, order) - area_under_running_mean(brier, brier.argsort()))
        / brier.mean(),
        PAvPU=(accurate == (uncertainty <= uncertainty.mean())).mean(),
        unknown_AUROC=sk.roc_auc_score(labels[scored] == UNKNOWN, values[scored]),
        unknown_AP=sk.average_precision_score(labels[scored] == UNKNOWN, values[scored]),
        unknown_FPR95=false_rate[np.argmax(true_rate >= 0.95)],
    )
    assert {key: ours[f"{name}.{key}"] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_it_gives_what_iou_metric_gives_and_writes_the_same_files(tmp_path):
    samples = [dict(make_sample(), img_path=f"{index}.jpg") for index in range(3)]
    for sample in samples:
        sample["gt_sem_seg"]["data"][:, :6] = 255
    settings = dict(iou_metrics=["mIoU", "mDice", "mFscore"], prefix="city")
    stock = score(samples, kind=IoUMetric, output_dir=str(tmp_path / "stock"), **settings)
    ours = score(samples, output_dir=str(tmp_path / "ours"), **settings)
    assert {name: ours[name] for name in stock} == pytest.approx(stock, abs=0.011)
    assert (tmp_path / "ours/2.png").read_bytes() == (tmp_path / "stock/2.png").read_bytes()
    assert score(samples, output_dir=str(tmp_path / "only"), format_only=True) == {}


def test_a_plain_model_is_scored_by_entropy_confidence_and_its_largest_logit():
    samples = [make_sample(bayesian=False) for _ in range(3)]
    ours, labels = score(samples, unknown_ids=[UNKNOWN]), stacked(samples, "gt_sem_seg")
    largest = stacked(samples, "seg_logits").max(-1)[labels != 255]
    assert largest.min() < 0 < largest.max()
    expected = sk.roc_auc_score(labels[labels != 255] == UNKNOWN, -largest)
    assert ours["max_logit.unknown_AUROC"] == pytest.approx(expected, abs=1e-3)
    assert {name.split(".")[0] for name in ours if "." in name} == {"total", "max_logit", "confidence"}


def test_a_one_channel_head_is_read_as_probabilities():
    probs = torch.rand(1, *SIZE)
    labels = torch.bernoulli(probs).long()
    fields = dict(seg_logits=probs, pred_sem_seg=(probs > 0.3).float(), gt_sem_seg=labels)
    ours = score([{name: dict(data=values) for name, values in fields.items()}], classes=2)
    assert ours["NLL"] == pytest.approx(sk.log_loss(labels.flatten(), probs.flatten()), abs=1e-5)


def test_anomaly_masks_give_the_unknown_scores_alone(case):
    samples, with_classes, _, _ = case
    for sample in samples:
        labels = sample["gt_sem_seg"]["data"]
        sample["gt_sem_seg"]["data"] = torch.where(labels == 255, 255, labels == UNKNOWN)
    assert score(samples, anomaly_masks=True) == {
        key: value for key, value in with_classes.items() if "unknown" in key
    }


def test_an_image_without_labels_adds_nothing(case):
    samples, before, _, _ = case
    void = make_sample()
    void["gt_sem_seg"]["data"][:] = 255
    assert score([void, *samples, void], unknown_ids=[UNKNOWN]) == before
    with pytest.raises(DataError, match="No mask has a pixel"):
        score([void])


def test_the_state_does_not_grow_and_is_cleared_by_evaluating():
    metric, sizes = make_metric(unknown_ids=[UNKNOWN]), []
    for count in (5, 45):
        metric.process({}, [make_sample(size=(12, 12)) for _ in range(count)])
        sizes.append(len(pickle.dumps(vars(metric))) // 1000)
    assert sizes[0] == sizes[1]
    metric.evaluate(50)
    sample = make_sample()
    metric.process({}, [sample])
    assert metric.evaluate(1) == score([sample], unknown_ids=[UNKNOWN])


def test_inputs_that_would_give_wrong_scores_are_refused():
    sample = dict(make_sample(), seg_map_path="masks/a.png")
    with pytest.raises(DataError, match=r"masks/a.png holds label 9, but only 0–3"):
        score([sample])
    with pytest.raises(DataError, match="only 0, 1 and"):
        score([sample], anomaly_masks=True)
    with pytest.raises(ConfigError, match="3 classes and the model 4"):
        score([sample], classes=3)
    with pytest.raises(DataError, match="Give them one size"):
        score([dict(sample, gt_sem_seg=make_sample(size=(8, 8))["gt_sem_seg"])])
    with pytest.raises(ConfigError, match="SegTTAModel"):
        score([dict(sample, pred_sem_seg=make_sample()["pred_sem_seg"])], unknown_ids=[UNKNOWN])
    sample["seg_logits"]["data"][0, 0, 0] = torch.nan
    with pytest.raises(DataError, match="not finite"):
        score([sample], unknown_ids=[UNKNOWN])


def test_it_scores_and_plots_through_the_runner(trained_stock, data_root, tmp_path):
    cfg = tiny_config(data_root, tmp_path, None, load_from=str(trained_stock.checkpoint))
    cfg.test_evaluator = dict(type="UncertaintyMetric", plot_dir=str(tmp_path / "plots"))
    metrics = Runner.from_cfg(cfg).test()
    assert metrics["NLL"] == pytest.approx(np.log(11), abs=0.3)
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == ["reliability.png", "risk_coverage.png"]


def test_scores_on_strokes_are_not_given_as_the_models():
    whole, strokes = make_sample(), make_sample()
    labels = strokes["gt_sem_seg"]["data"]
    labels[:, torch.arange(SIZE[0]) % 10 != 8] = 255
    assert "mIoU" in score([whole, whole, strokes], unknown_ids=[UNKNOWN])
    found = score([whole, strokes, strokes], unknown_ids=[UNKNOWN])
    assert "strokes_only.mIoU" in found and all(name.startswith("strokes_only.") for name in found)
