import numpy as np

from jaxseg.data.phantoms import TASK
from jaxseg.training.validation import present_dice


def test_an_epoch_gets_no_dice_for_a_region_that_its_patches_lacked():
    confusion = np.zeros((4, 4))
    confusion[2, 2] = confusion[2, 0] = 5
    assert present_dice(confusion, TASK) == {"WT": 2 / 3}
