"""A run's last work: its held-out cases, predicted on their files' grids and scored as `evaluate` scores them."""

import tempfile
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data import codings, nifti, restore
from jaxseg.data.task import IGNORED, Subject, Task
from jaxseg.inference.segmenter import Segmenter
from jaxseg.metrics.cohorts import COHORTS
from jaxseg.metrics.pairs import score_files, thread_count
from jaxseg.metrics.scores import CaseScores
from jaxseg.storage import held_out
from jaxseg.storage.held_out import HeldOut
from jaxseg.storage.run_folder import RunFolder
from jaxseg.storage.runs import WORST
from jaxseg.training import pictures, validation

_FEW = 8


def score(segmenter: Segmenter, subjects: Sequence[Subject], cohorts: dict[str, str], folder: RunFolder) -> HeldOut:
    """Write the masks, their scores and the report's slices. Without `cohorts`, only overlaps are counted."""
    task = segmenter.models[0].task

    def judge(subject: Subject, labels: np.ndarray) -> tuple[CaseScores, dict[str, Any], dict[str, Any]]:
        if cohorts:
            scores = _write_and_score(subject, labels, task, cohorts[subject.id], folder.held_out)
        else:
            scores = CaseScores(validation.confusion(subject, labels, task), {})
        dice = validation.region_dice(scores.confusion, task)
        _, worst = min(task.coding.regions, key=lambda region: dice[region[0]])
        shown = pictures.lesion_slice(subject), pictures.error_slice(subject, labels, worst)
        usual, wrong = (one.arrays(case=subject.id, prediction=labels[:, :, one.plane].copy()) for one in shown)
        return scores, usual, wrong

    with ThreadPoolExecutor(thread_count()) as threads:
        jobs = {
            subject.id: threads.submit(judge, subject, found.labels) for subject, found in segmenter.segment(subjects)
        }
    scores = {case: job.result()[0] for case, job in jobs.items()}
    ranked = sorted(jobs, key=lambda case: sum(validation.region_dice(scores[case].confusion, task).values()))
    for name, place in {"worst": 0, "median": len(ranked) // 2, "best": -1}.items() if ranked else ():
        folder.write_slice(name, jobs[ranked[place]].result()[1])
    for name, case in zip(WORST, ranked, strict=False):
        folder.write_slice(name, jobs[case].result()[2])

    result = HeldOut(scores)
    if cohorts and (sources := [subject.source for subject in subjects if subject.source]):
        truths = {source.case.id: source.label for source in sources}
        result = HeldOut(scores, truths, {case: cohorts[case] for case in scores}, sources[0].coding)
        held_out.write_table(folder.held_out, scores, sources[0].coding)
    folder.write_scores(result)
    return result


def foresee_seconds(subjects: Sequence[Subject], task: Task, cohorts: dict[str, str]) -> float:
    """Of writing and scoring them all. A middling case's truth, moved a little, stands in for a model's mask."""
    usual = sorted(subjects, key=lambda subject: sum(subject.class_counts[1:]))[len(subjects) // 2]
    labels = np.roll(np.where(usual.label == IGNORED, 0, usual.label), (2, 2, 1), (0, 1, 2))
    with tempfile.TemporaryDirectory() as folder:
        work = partial(_write_and_score, usual, labels, task, cohorts[usual.id], Path(folder))
        seconds = timeit.timeit(work, number=1)
        if len(subjects) > _FEW:  # The first time fills tables, which must not be counted for every case.
            seconds = timeit.timeit(work, number=1)
    return seconds * len(subjects) / max(thread_count() / 2, 1)


def _write_and_score(subject: Subject, labels: np.ndarray, task: Task, cohort: str, folder: Path) -> CaseScores:
    assert subject.source
    coding, path, truth = subject.source.coding, held_out.mask_path(folder, subject.id), subject.source.label
    classes, like = restore.labels_beside_truth(labels, subject.source, task)
    nifti.write(path, codings.encode(classes, coding), like, coding, {"trained_on": False})
    prediction = nifti.read_labels(path)
    return score_files(nifti.read_labels(truth), prediction, coding, prediction.coding or coding, COHORTS[cohort])
