import pytest

from jaxseg.data import nifti
from tests.support import SHAPE
from tools import host_check


@pytest.mark.parametrize("prepared", [False, True])
def test_the_baseline_reads_every_linked_case_and_writes_its_mask(phantom_folder, tmp_path, prepared):
    host_check.copy_files(host_check.link(phantom_folder, tmp_path / "cases", 7), tmp_path / "out", prepared)
    masks = [nifti.read_labels(path).values for path in sorted((tmp_path / "out").iterdir())]
    assert len(masks) == 7 and all(mask.shape == SHAPE and mask.any() for mask in masks)
    assert (masks[0] == masks[5]).all() and (masks[0] != masks[1]).any()
