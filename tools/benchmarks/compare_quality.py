"""Compare `fit` with the usual ways to get uncertainty. Finished steps are kept, so a run can be resumed."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from quality import second_opinion
from quality.data_sets import DUBAI, NUCLEI, POLYPS, RETINA, DataSet
from quality.examples import draw_examples
from quality.few_images import Task, few_image_tables
from quality.figures import draw_comparison, draw_curves
from quality.label_noise import label_noise_table
from quality.networks import CLASSES, camvid_config, camvid_files, train
from quality.other_data import demo_network, nuclei_table
from quality.scoring import Table, folder_files
from quality.street_scenes import LEFT_OUT, StreetScenes

_STEPS = 1000


def _markdown(table: Table) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in table]
    return "\n".join([lines[0], "|---" + "|---:" * (len(table[0]) - 1) + "|", *lines[1:]])


def _streets(data: Path, work: Path) -> list[Table]:
    comparison = second_opinion.camvid(data, work, _STEPS)
    return [second_opinion.camvid_table(comparison, data), *second_opinion.road_tables(comparison, data)]


def _prepared(data_set: DataSet, splits: dict[str, str], data: Path, work: Path) -> list[Table]:
    comparison, root = second_opinion.prepared(data_set, data, work)
    tables = [comparison.table(title, split, folder_files(root / split)) for split, title in splits.items()]
    return [*tables, second_opinion.observer_table(comparison, root)] if data_set is RETINA else tables


def _few_images(data: Path, work: Path) -> list[Table]:
    streets = [camvid_files(data / "camvid", split) for split in ("train", "test")]
    tasks = [Task("camvid", CLASSES, streets[0], streets[1][::6], work, void=11)]
    for data_set in (POLYPS, DUBAI, RETINA, NUCLEI):
        own, val, test = (
            folder_files(data_set.prepared(data, work) / split) for split in ("train", "val", "test")
        )
        tasks.append(Task(data_set.name, data_set.classes, own if len(own) >= 20 else [*own, *val], test, work))
    tables = few_image_tables(tasks)
    draw_examples(work, work / "examples.jpg")
    return tables


def _last_layers(data: Path, work: Path) -> list[Table]:
    streets = data / "camvid"
    networks = [train(camvid_config(streets, LEFT_OUT, _STEPS), work / f"camvid/seed{n}", n) for n in range(3)]
    scenes = StreetScenes(streets, networks)
    tables = [scenes.table(), label_noise_table(streets, work / "label_noise", _STEPS // 2)]
    draw_curves(scenes, work / "curves.png")
    draw_comparison(networks[0], camvid_files(streets, "test")[0][0], work / "comparison_camvid.png")
    draw_comparison(*demo_network(work / "demo", 2 * _STEPS // 5), work / "comparison.png")
    return [*tables, nuclei_table(data / "nuclei", work / "histology", _STEPS // 5)]


_PARTS: dict[str, Callable[[Path, Path], list[Table]]] = {
    "streets": _streets,
    "polyps": functools.partial(_prepared, POLYPS, dict(test="Kvasir, held out", clinicdb="ClinicDB")),
    "dubai": functools.partial(_prepared, DUBAI, dict(test="Dubai, tile 6")),
    "nuclei": functools.partial(_prepared, NUCLEI, dict(test="Nuclei")),
    "retina": functools.partial(_prepared, RETINA, dict(test="Retina")),
    "few-images": _few_images,
    "last-layers": _last_layers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds camvid, road_unknowns, polyps, dubai, nuclei and retina")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS), help="the tables to make")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/quality"))
    options = parser.parse_args()
    for part in options.only:
        report = "\n\n".join(map(_markdown, _PARTS[part](options.data, options.work_dir))) + "\n"
        (options.work_dir / f"{part}.md").write_text(report, encoding="utf-8")
        print(report)
    print(f"The tables and pictures are in {options.work_dir}")


if __name__ == "__main__":
    main()
