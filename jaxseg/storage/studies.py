"""A study's folder: a run for each config, fold and seed."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxseg.errors import require
from jaxseg.storage import held_out
from jaxseg.storage.run_folder import RunFolder

_log = logging.getLogger("jaxseg")


def run_path(study: Path, config: str, fold: int | str, seed: int | str) -> Path:
    return study / config / f"fold{fold}-seed{seed}"


def runs_in(path: Path) -> list[Path]:
    """Those of a study, or of one of its configs. Any other folder stands for itself."""
    if (path / "config.json").exists():
        return [path]
    plans = (
        plan for config in ("", "*") for plan in path.glob(str(run_path(Path(), config, "*", "*") / "config.json"))
    )
    return sorted((plan.parent for plan in plans), key=lambda run: (run.parent, len(run.name), run.name)) or [path]


def holds_models(path: Path) -> bool:
    """Whether it is a model, a run or a study, rather than scans."""
    first = runs_in(path)[0]
    return (first / "model.json").is_file() or (first / "metrics.jsonl").is_file() or RunFolder(first).has_model()


def members(paths: Iterable[Path]) -> list[Path]:
    """The models of an ensemble, in which a study of one config stands for its finished runs."""
    return [member for path in paths for member in _members(path)]


def _members(path: Path) -> list[Path]:
    runs = runs_in(path)
    configs = sorted({str(run.parent) for run in runs})
    require(len(configs) == 1, f"{path} is a study of several configs; name one or more of {', '.join(configs)}")
    finished = [run for run in runs if RunFolder(run).has_model()]
    if 0 < len(finished) < len(runs):
        _log.warning(f"{path}: the ensemble is of the {len(finished)} of its runs that have finished")
    return finished or runs


def join_held_out(runs: Sequence[Path]) -> None:
    """The folds' masks and scores in one folder beside them."""
    parts = [(folder.held_out, folder.scores()) for folder in map(RunFolder, runs)]
    for source, held in parts:
        if not all(held_out.mask_path(source, case).exists() for case in held.scores):
            _log.warning(f"{source} lacks masks, as those of earlier releases do, so the folds are not joined")
            return
    held_out.join(parts, RunFolder(runs[0].parent).held_out)
