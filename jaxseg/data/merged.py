"""A task with all of its lesion classes merged into one, for a cascade's first network."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxseg.data.codings import CODINGS
from jaxseg.data.task import IGNORED, Subject, Task


def lesion_task(task: Task) -> Task:
    return replace(task, coding=CODINGS["binary"])


class _Merged:
    """A view, so that no array is copied or stays mapped."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.class_counts = (subject.class_counts[0], sum(subject.class_counts[1:]))

    @property
    def label(self) -> np.ndarray:
        label = self._subject.label
        return np.where(label == IGNORED, label, np.minimum(label, 1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subject, name)


def lesion_subject(subject: Subject) -> Subject:
    return cast(Subject, _Merged(subject))
