"""BaseASS: patches drawn where the network errs, and the error maps rebuilt after each epoch."""

import torch
from torch import Tensor

from .networks import CLASSES
from .prediction import Predictor
from .subjects import Subjects
from .training import Trainer

ACCEPTANCE_FLOOR = 0.01


class Sampler:
    """Proposes a class, a subject that has it and one of its voxels, each uniformly; accepts in step with the error."""

    def __init__(self, subjects: Subjects) -> None:
        device = subjects.labels.device
        self.errors = torch.ones(subjects.labels.shape, device=device)
        voxel_lists: list[Tensor] = []
        shares: list[float] = []
        for label in range(CLASSES):
            members = ((subjects.labels == label) & subjects.brains).flatten(1)
            found = [row.nonzero().squeeze(1) + subject * len(row) for subject, row in enumerate(members) if row.any()]
            voxel_lists += found
            shares += [1 / len(found) for _ in found]
        self.voxels = torch.cat(voxel_lists)
        self.list_shares = torch.tensor(shares, device=device)
        self.list_sizes = torch.tensor([len(voxels) for voxels in voxel_lists], device=device)
        self.list_starts = self.list_sizes.cumsum(0) - self.list_sizes

    def propose(self, count: int) -> Tensor:
        """Flat indices into the error maps."""
        lists = torch.multinomial(self.list_shares, count, replacement=True)
        offsets = torch.randint(2**62, (count,), device=lists.device) % self.list_sizes[lists]
        return self.voxels[self.list_starts[lists] + offsets]

    def draw(self, count: int) -> list[list[int]]:
        """Centres as (subject, x, y, z). Accepted proposals are independent draws, so the first `count` will do."""
        accepted = self.voxels[:0]
        while len(accepted) < count:
            proposals = self.propose(round(count / ACCEPTANCE_FLOOR))
            thresholds = torch.rand(len(proposals), device=proposals.device) - ACCEPTANCE_FLOOR
            accepted = torch.cat([accepted, proposals[self.errors.take(proposals) > thresholds]])
        return torch.stack(torch.unravel_index(accepted[:count].cpu(), self.errors.shape), dim=1).tolist()


class BaseASS:
    def __init__(self, subjects: Subjects, trainer: Trainer, predictor: Predictor) -> None:
        self.subjects = subjects
        self.trainer = trainer
        self.predictor = predictor
        self.sampler = Sampler(subjects)

    def train(self, steps: int, batch: int) -> None:
        # The maps are fixed within an epoch, so all centres are drawn first and no step waits for the device.
        centres = self.sampler.draw(steps * batch)
        for start in range(0, len(centres), batch):
            self.trainer.step(*self.subjects.patches(centres[start : start + batch]), regularise=True)

    def refresh_errors(self, count: int, scans_at_once: int) -> None:
        """Rebuild the error maps of the first `count` subjects."""
        self.predictor.adopt_weights()
        for start in range(0, count, scans_at_once):
            group = slice(start, min(start + scans_at_once, count))
            images, labels = self.subjects.images[group].contiguous(), self.subjects.labels[group].contiguous()
            self.sampler.errors[group] = self.predictor.errors(images, labels)
