"""Synthetic subjects resident on the device, and the patches cut from them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .networks import CHANNELS
from .runtime import Runtime

# Label and radius of each nested shell, outermost first: oedema, enhancing, necrotic. The volume spans -1 to 1.
LESION_SHELLS = ((2, 0.35), (3, 0.22), (1, 0.14))
BRAIN_RADIUS = 0.8


def phantom(volume: Sequence[int], runtime: Runtime) -> tuple[Tensor, Tensor, Tensor]:
    """The image, labels and brain mask of an ellipsoid of noise with one lesion."""
    axes = [torch.linspace(-1, 1, side, device=runtime.device) for side in volume]
    position = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
    brain = position.norm(dim=-1) < BRAIN_RADIUS
    from_lesion = (position - torch.empty(3, device=runtime.device).uniform_(-0.25, 0.25)).norm(dim=-1)
    labels = torch.zeros_like(brain, dtype=torch.uint8)
    for label, radius in LESION_SHELLS:
        labels.masked_fill_((from_lesion < radius) & brain, label)
    image = (torch.randn(*volume, CHANNELS, device=runtime.device) + labels.unsqueeze(-1)) * brain.unsqueeze(-1)
    return image.to(runtime.dtype), labels, brain


class Subjects:
    """Volumes stored inside a border of zeros, which makes every patch a plain slice, even one that overhangs."""

    def __init__(self, count: int, volume: Sequence[int], patch: Sequence[int], runtime: Runtime) -> None:
        self.patch = patch
        padded = [side + width - 1 for side, width in zip(volume, patch, strict=True)]
        borders = [(width - 1) // 2 for width in patch]
        interior = (slice(None), *(slice(start, start + side) for start, side in zip(borders, volume, strict=True)))
        self.padded_images = torch.zeros(count, *padded, CHANNELS, dtype=runtime.dtype, device=runtime.device)
        self.padded_labels = torch.zeros(count, *padded, dtype=torch.uint8, device=runtime.device)
        self.images = self.padded_images[interior]
        self.labels = self.padded_labels[interior]
        self.brains = torch.zeros(count, *volume, dtype=torch.bool, device=runtime.device)
        for subject in range(count):
            self.images[subject], self.labels[subject], self.brains[subject] = phantom(volume, runtime)

    def patches(self, centres: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Images and labels around each (subject, x, y, z)."""
        # The border shifts coordinates by just enough to turn a centre into its patch's first corner.
        windows = [
            (subject, *(slice(start, start + width) for start, width in zip(corner, self.patch, strict=True)))
            for subject, *corner in centres
        ]
        images = torch.stack([self.padded_images[window] for window in windows])
        return images, torch.stack([self.padded_labels[window] for window in windows])
