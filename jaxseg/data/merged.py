"""A task with all of its lesion classes merged into one, for a cascade's first network."""

from dataclasses import replace

import numpy as np

from jaxseg.data.codings import CODINGS
from jaxseg.data.task import IGNORED, Subject, Task


def lesion_task(task: Task) -> Task:
    return replace(task, coding=CODINGS["binary"])


def lesion_subject(subject: Subject) -> Subject:
    """A view, so that no array is copied or stays mapped."""

    def label() -> np.ndarray:
        return np.where(subject.label == IGNORED, subject.label, np.minimum(subject.label, 1))

    counts = subject.class_counts[0], sum(subject.class_counts[1:])
    return replace(subject, image=lambda: subject.image, brain=lambda: subject.brain, label=label, class_counts=counts)
