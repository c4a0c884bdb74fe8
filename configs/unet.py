"""The full recipe for a GPU: a residual U-Net of nnU-Net's class, with patch and batch fitted to data and device.

Its 250,000 steps are nnU-Net's; `--minutes` stretches the schedule to your time. Dice on full BraTS: not measured.
"""

from jaxseg import losses
from jaxseg.cleanup import Cleanup
from jaxseg.config import Config
from jaxseg.models import UNet
from jaxseg.optimizers import AdamW
from jaxseg.sampling import Augmentation, ForegroundBackground

config = Config(
    recipe="unet",
    network=UNet(),
    sampler=ForegroundBackground(patch=(128, 128, 128), batch=4, steps_per_epoch=250),
    fit_sizes=True,
    augmentation=Augmentation(thick_slices=5.0, low_resolution=1.0),
    outputs="regions",
    loss=losses.dice_and_cross_entropy,
    optimizer=AdamW(),
    l1=0.0,
    l2=0.0,
    epochs=1000,
    averaging=0.05,
    window_overlap=0.5,
    cleanup=Cleanup(),
    train_fraction=0.8,
    validation_patches=100,
)
