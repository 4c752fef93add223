"""Compare `fit` with the usual ways to get uncertainty. Finished steps are kept, so a run can be resumed."""

import argparse
from pathlib import Path
from typing import Any

from quality.figures import draw_comparison, draw_curves
from quality.label_noise import label_noise_table
from quality.networks import camvid_config, camvid_files, train
from quality.other_data import demo_network, nuclei_table
from quality.street_scenes import LEFT_OUT, StreetScenes


def _markdown(table: list[list[Any]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in table]
    return "\n".join([lines[0], "|---" + "|---:" * (len(table[0]) - 1) + "|", *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path, help="the folder that holds train, trainannot and the rest")
    parser.add_argument("--nuclei", type=Path, help="a folder with {fluorescence,histology}/{images,masks}")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/quality"))
    parser.add_argument(
        "--steps", type=int, default=1000, help="for each seed; use a new work folder to change it"
    )
    options = parser.parse_args()
    data, work, steps = options.camvid, options.work_dir, options.steps

    networks = [train(camvid_config(data, LEFT_OUT, steps), work / f"seed{seed}", seed) for seed in range(3)]
    scenes = StreetScenes(data, networks)
    tables = [scenes.table(), label_noise_table(data, work / "label_noise", steps // 2)]
    if options.nuclei:
        tables.append(nuclei_table(options.nuclei, work / "nuclei", steps // 5))
    draw_curves(scenes, work / "curves.png")
    draw_comparison(networks[0], camvid_files(data, "test")[0][0], work / "comparison_camvid.png")
    draw_comparison(*demo_network(work / "demo", 2 * steps // 5), work / "comparison.png")

    report = "\n\n".join(map(_markdown, tables)) + "\n"
    (work / "results.md").write_text(report, encoding="utf-8")
    print(f"{report}\nThe tables and pictures are in {work}")


if __name__ == "__main__":
    main()
