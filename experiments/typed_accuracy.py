"""Trains with default options on ACM and on the three Formula 1 tasks, and prints the scores over three seeds."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

SCHEMAS = Path(__file__).resolve().parents[1] / "datasets"
FREEZE_AT = "2010-01-01"
# Each task's folder of tables and its metric.
TASKS = {
    "acm": ("acm_heco", "accuracy"),
    "dnf": ("ergast_f1", "auroc"),
    "top3": ("ergast_f1", "auroc"),
    "position": ("ergast_f1", "mae"),
}


def fast_trainer(*arguments: object) -> str:
    command = [sys.executable, "-m", "fast_trainer", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def imported(task: str, data: Path, out: Path) -> Path:
    """A schema's paths are relative to it, so it is written beside a copy of the tables."""
    tables, dataset = TASKS[task][0], out / f"{task}-data"
    if not (out / tables).exists():
        shutil.copytree(data / tables, out / tables, copy_function=shutil.copyfile)
        for folder in (out / tables).glob("**"):
            folder.chmod(0o755)
    if not dataset.exists():
        schema = out / tables / f"{task}.yaml"
        schema.write_text((SCHEMAS / f"{tables}.yaml").read_text().replace("dnf", task))
        fast_trainer("import", schema, "--out", dataset)
    return dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.")
    parser.add_argument("data", type=Path, help="the folder that holds acm_heco and ergast_f1")
    parser.add_argument("--out", type=Path, default=Path("runs/typed-accuracy"), help="finished runs are kept")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    arguments, flags = parser.parse_known_args()
    print("| Task | History | Metric | Validation | Test |\n|---|---|---|---|---|")
    for task in arguments.only:
        dataset, metric = imported(task, arguments.data, arguments.out), TASKS[task][1]
        histories = {"": []} if task == "acm" else {"all": [], "frozen": ["--freeze-at", FREEZE_AT]}
        for history, freeze in histories.items():
            run = arguments.out / "-".join(filter(None, (task, history)))
            options = ["--trials", 3, "--resume", "--json", "--no-progress", *freeze, *flags]
            summary = json.loads(fast_trainer("train", dataset, "--out", run, *options))
            scores = (f"{summary[s][metric]:.3f} ± {summary['std'][s][metric]:.3f}" for s in ("valid", "test"))
            print(f"| {' | '.join([task, history, metric, *scores])} |", flush=True)


if __name__ == "__main__":
    main()
