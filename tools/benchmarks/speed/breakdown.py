"""Where the time for a frame's labels and maps goes."""

import cProfile
import pstats
from collections.abc import Iterator

from speed.inference import frame_batch, predict_one
from speed.measuring import Row
from speed.subjects import Subjects

# Each step's functions, of which none calls another step's.
_STEPS = {
    "The backbone": ["mit_features"],
    "The decoder": ["feature_bands"],
    "The last layer's four projections": ["distribution"],
    "Novelty": ["score_features", "score_window"],
    "The estimator, on the feature map": ["summarise"],
    "Probabilities, labels, entropies and `unknown` of the pixels": ["predict_pixels"],
}


def profile_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    model, profiler = subjects.model(19), cProfile.Profile()
    batch = frame_batch(subjects, model)
    predict_one(model, batch, keep_logits=False)
    for _ in range(rounds):
        profiler.runcall(predict_one, model, batch, keep_logits=False)
    stats = pstats.Stats(profiler).stats  # type: ignore[attr-defined]
    whole = max(cumulative for _, _, _, cumulative, _ in stats.values()) / rounds
    times = {
        step: sum(row[3] for (file, _, name), row in stats.items() if name in names and "mmseg_vbll" in file)
        / rounds
        for step, names in _STEPS.items()
    }
    for step, time in (times | {"Resampling, and the rest": whole - sum(times.values())}).items():
        yield step, time, "the whole", whole, "s"
