"""The best model for minutes: a small U-Net, fitted to the data and to `--minutes` by the rules of docs/recipe.md.

The sizes here are those for gliomas, where it works at half resolution and answers at full.
docs/results.md has its Dice.
"""

from jaxseg import losses
from jaxseg.cleanup import Cleanup
from jaxseg.config import Config
from jaxseg.models import UNet
from jaxseg.optimizers import Muon
from jaxseg.sampling import Augmentation, PerLesion

config = Config(
    recipe="quick",
    network=UNet(widths=(16, 32, 48, 64), blocks=(1,), norm="batch", deep_supervision=0, strided_stem=True),
    sampler=PerLesion(patch=(48, 48, 48), batch=4, steps_per_epoch=250),
    augmentation=Augmentation(
        chance=0.9,
        scaling=0.5,
        interpolation="nearest",
        contrast=0.6,
        brightness=0.4,
        gamma=0.8,
        noise=0.3,
        bias_field=0.15,
        lesion_contrast=0.6,
        class_contrast=0.3,
        thick_slices=5.0,
        low_resolution=1.0,
    ),
    outputs="regions",
    loss=losses.dice_and_cross_entropy,
    optimizer=Muon(rate=0.006, weight_decay=0.1),
    l1=0.0,
    l2=0.0,
    epochs=30,
    averaging=0.1,
    window_overlap=0.25,
    cleanup=Cleanup(),
    train_fraction=0.8,
    # Compiling the validation on patches would take a good part of a short run; whole scans give the curve.
    validation_patches=0,
)
