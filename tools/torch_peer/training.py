"""The losses and the training step. Images arrive as (batch, x, y, z, channel), so they are channels-last already."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .networks import CLASSES, penalised_kernels
from .runtime import Runtime

LEARNING_RATE = 5e-4
L1_WEIGHT = 1e-5
L2_WEIGHT = 5e-3
MAX_GRADIENT_NORM = 1.0
DICE_SMOOTHING = 1e-7


def masked_dice_loss(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    inside = mask.unsqueeze(1)
    classes = torch.arange(CLASSES, device=labels.device, dtype=labels.dtype).view(1, -1, 1, 1, 1)
    predicted = logits.softmax(1, dtype=torch.float32) * inside
    truth = (labels.unsqueeze(1) == classes) & inside
    voxels = (0, 2, 3, 4)
    overlap = (predicted * truth).sum(voxels)
    sizes = predicted.sum(voxels) + truth.sum(voxels)
    return 1 - ((2 * overlap + DICE_SMOOTHING) / (sizes + DICE_SMOOTHING)).mean()


def network_loss(network: nn.Module, images: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
    """Cross-entropy for patches; soft Dice for a whole volume, which comes with a mask."""
    logits = network(images.movedim(-1, 1))
    return F.cross_entropy(logits.float(), labels.long()) if mask is None else masked_dice_loss(logits, labels, mask)


class Trainer:
    def __init__(self, network: nn.Module, runtime: Runtime) -> None:
        self.network = network
        self.runtime = runtime
        self.parameters = list(network.parameters())
        self.kernels = penalised_kernels(network)
        self.optimiser = torch.optim.Adam(self.parameters, LEARNING_RATE, fused=True)
        # Compiled with the network, the loss never writes out float32 logits.
        self.loss = runtime.compile(network_loss)

    def step(self, images: Tensor, labels: Tensor, mask: Tensor | None = None, *, regularise: bool = False) -> None:
        """One Adam update, with the weight penalty and gradient clipping if `regularise`. Never waits for a GPU."""
        if not self.network.training:
            self.network.train()
        self.runtime.begin_iteration()
        with self.runtime.autocast():
            loss = self.loss(self.network, images, labels, mask)
        loss.backward()
        if regularise:
            self.add_penalty_gradient()
            nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()

    @torch.no_grad()
    def add_penalty_gradient(self) -> None:
        """Three multi-tensor operations, where autograd would launch several for each layer."""
        gradients = [kernel.grad for kernel in self.kernels]
        torch._foreach_add_(gradients, torch._foreach_sign(self.kernels), alpha=L1_WEIGHT)
        torch._foreach_add_(gradients, self.kernels, alpha=2 * L2_WEIGHT)
