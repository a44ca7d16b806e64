"""The files of a run. See docs/formats.md."""

import contextlib
import dataclasses
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import fast_trainer
from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._files import (
    check_replaceable,
    is_partial,
    locked,
    read_versioned_json,
    remove,
    staged_file,
    write_json,
    write_text,
)
from fast_trainer.core._options import flag_name
from fast_trainer.training.loop._config import FREE_ON_RESUME, LoopConfig

FORMAT_VERSION = 1
STREAMS, IMAGES = "streams", "images"
"""A run without a graph records one of these as its task."""

Config = TypeVar("Config", bound=LoopConfig)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """A run record says what the weights were trained on, and how to read their outputs."""

    dataset: str | None
    """The dataset's path, or None for a dataset that was never saved."""
    fingerprint: str
    model: str
    num_features: int = 0
    in_channels: int = 0
    feature_encodings: list[dict[str, Any]] | None = None
    subgraphs: bool = False
    task: str
    class_names: list[str]
    plan: dict[str, Any] | None = None
    """The settings of a CNN's plan that must stay the same when the run is resumed."""
    versions: dict[str, str]

    @property
    def example_kind(self) -> str:
        return "subgraphs" if self.subgraphs else "nodes"


class TrialFolder:
    """A trial folder holds the result files of one trial. The trial is finished once it has a summary."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.weights = path / "model.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.trace = path / "trace.json"

    def write_metrics(self, history: list[dict[str, Any]]) -> None:
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in history))

    def append_metrics(self, record: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, {"format_version": FORMAT_VERSION, **summary})

    def read_summary(self) -> dict[str, Any]:
        return _read_document(self.summary)


class RunFolder(TrialFolder):
    """A run folder holds a run's record, options and results. Several trials each get a folder inside it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.record = path / "run.json"
        self.config = path / "config.json"

    def trial(self, index: int, num_trials: int) -> TrialFolder:
        return self if num_trials == 1 else TrialFolder(self.path / f"trial-{index + 1}")

    def has_checkpoint(self) -> bool:
        return self.record.is_file() and any(trial.checkpoint.is_file() for trial in self.trials_on_disk())

    def was_started_since(self, moment: float | None) -> bool:
        """Whether the run was started at or after `moment`.

        A restarted job resumes its own run, but not an older one.
        """
        return moment is not None and self.record.is_file() and self.record.stat().st_ctime >= moment

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        if self.record.is_file() and not (resume or overwrite):
            raise InputError(
                f"{self.path} already holds a run; pass --resume to go on with it, --overwrite to replace it, "
                "or choose another --out."
            )
        check_replaceable(self.path, True, "run folder", lambda _: self.record.is_file())

    @contextlib.contextmanager
    def claimed(self, record: RunRecord, config: LoopConfig, resume: bool, overwrite: bool) -> Iterator[None]:
        """Locks the folder and readies it for this run, afresh or from its checkpoints."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            self.check_usable(resume, overwrite)
            if resume and self.has_checkpoint():
                self._check_same_run(record, config)
                self._remove_results(everything=False, summaries=self.read_config(type(config)) != config)
            else:
                self._remove_results(everything=True, summaries=True)
            for path, content in ((self.record, record), (self.config, config)):
                write_json(path, {"format_version": FORMAT_VERSION, **dataclasses.asdict(content)})
            yield

    def read_record(self) -> RunRecord:
        if not self.record.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.record.name}.")
        try:
            return RunRecord(**_read_document(self.record))
        except TypeError as error:
            raise InputError(f"{self.record} is damaged ({first_line(error)}).") from error

    def read_config(self, kind: type[Config]) -> Config:
        options = _read_document(self.config)
        if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(kind)}):
            raise InputError(f"{self.config} has the unknown option {shown(unknown[0])}; is it another command's run?")
        return kind(**options)

    def adopt(self, best: TrialFolder) -> None:
        """Makes a trial's weights and metrics those of the whole run."""
        for source, target in ((best.weights, self.weights), (best.metrics, self.metrics)):
            with staged_file(target) as partial:
                shutil.copyfile(source, partial)

    def trials_on_disk(self) -> list[TrialFolder]:
        """Returns the run's own folder, followed by the numbered trial folders that exist."""
        numbered = [path for path in self.path.glob("trial-*") if re.fullmatch(r"trial-\d+", path.name)]
        return [self, *(TrialFolder(path) for path in numbered if path.is_dir())]

    def _remove_results(self, everything: bool, summaries: bool) -> None:
        """Removes unfinished writes and the chosen results, but no files that the user put in the folder."""
        for trial in self.trials_on_disk():
            doomed = [trial.summary] if summaries else []
            doomed += [trial.checkpoint, trial.weights, trial.metrics, trial.trace] if everything else []
            for path in [*doomed, *filter(is_partial, trial.path.iterdir())]:
                remove(path)
            if trial is not self and not any(trial.path.iterdir()):
                trial.path.rmdir()

    def _check_same_run(self, record: RunRecord, config: LoopConfig) -> None:
        earlier = self.read_record()
        if earlier.fingerprint != record.fingerprint:
            raise InputError(
                f"{self.path} was trained on other data ({earlier.dataset or 'held in memory'}); "
                "resume with that, or pass --overwrite in place of --resume."
            )
        before = dataclasses.asdict(self.read_config(type(config))) | (earlier.plan or {})
        now = dataclasses.asdict(config) | (record.plan or {})
        for name in now:
            if name not in FREE_ON_RESUME and before[name] != now[name]:
                raise InputError(
                    f"{self.path} was started with {flag_name(name)} {shown(before[name])}, not {shown(now[name])}; "
                    "resume with that, or pass --overwrite in place of --resume."
                )


def _read_document(path: Path) -> dict[str, Any]:
    document = read_versioned_json(path, FORMAT_VERSION)
    del document["format_version"]
    return document


def versions() -> dict[str, str]:
    return {"fast_trainer": fast_trainer.__version__, "torch": metadata.version("torch")}
