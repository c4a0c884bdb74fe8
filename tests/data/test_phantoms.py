import subprocess
import sys

import numpy as np
import pytest

from jaxseg.data import boxes, phantoms
from tests.data import scans


@pytest.mark.parametrize("seed", range(6))
def test_lesions_are_complete_and_no_threshold_finds_them(seed):
    subject = phantoms.subject(seed)
    assert min(subject.class_counts) > 0
    assert 0.04 < sum(subject.class_counts[1:]) / subject.brain.sum() < 0.1
    assert not subject.image[~subject.brain].any() and not subject.label[~subject.brain].any()
    tumour = subject.label[subject.brain] > 0
    for channel in subject.image[subject.brain].T:
        for order in (np.argsort(channel), np.argsort(-channel)):
            dice = 2 * np.cumsum(tumour[order]) / (np.arange(1, tumour.size + 1) + tumour.sum())
            assert dice.max() < 0.75


def test_files_hold_the_same_phantom_as_memory(tmp_path):
    phantoms.write(tmp_path, 2, shape=(24, 28, 20), seed=3)
    assert scans.first_case(tmp_path)[1] == phantoms.TASK
    read, made = scans.subject(tmp_path), phantoms.subject(3, (24, 28, 20))
    box = boxes.bounding(made.brain)
    np.testing.assert_equal((read.id, read.image, read.label), (made.id, made.image[box], made.label[box]))


def test_phantoms_in_memory_need_no_file_libraries():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['nibabel', 'isal', 'cc3d', 'jax']));"
        "from jaxseg.data import phantoms; phantoms.subject(0, (16, 16, 16))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
