"""Time a training step of a residual DynUNet, which is MONAI's layer for layer, with the loss of its BraTS recipe.

It needs only PyTorch. The last line printed is one JSON object.
"""

import argparse
import json
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .jobs import measure
from .networks import CHANNELS
from .runtime import PRECISIONS, Runtime, enable_fast_kernels

REGIONS = 3
SIDE_OUTPUTS = 3
DICE_SMOOTHING = 1e-5


def normed(inputs: int, width: int, side: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(inputs, width, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.InstanceNorm3d(width, affine=True))


def two_layers(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(normed(inputs, width, 3, stride), nn.LeakyReLU(inplace=True), normed(width, width))


class DynUNet(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        levels = [(CHANNELS, widths[0], 1), *((fine, coarse, 2) for fine, coarse in pairwise(widths))]
        self.encoder = nn.ModuleList(two_layers(*level) for level in levels)
        self.shortcuts = nn.ModuleList(normed(inputs, width, 1, stride) for inputs, width, stride in levels)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2, bias=False) for fine, coarse, _ in levels[1:])
        self.decoder = nn.ModuleList(two_layers(2 * width, width) for width in widths[:-1])
        self.heads = nn.ModuleList(nn.Conv3d(width, REGIONS, 1) for width in widths[:-1][: 1 + SIDE_OUTPUTS])

    def forward(self, x: Tensor) -> list[Tensor]:
        """Logits, finest first. MONAI would enlarge the side outputs; at their own sizes they are less work."""
        skips, logits = [], []
        for block, shortcut in zip(self.encoder, self.shortcuts, strict=True):
            x = F.leaky_relu_(block(x).add_(shortcut(x)))
            skips.append(x)
        for level in reversed(range(len(self.decoder))):
            x = F.leaky_relu_(self.decoder[level](torch.cat([self.ups[level](x), skips[level]], 1)))
            if level < len(self.heads):
                logits.append(self.heads[level](x))
        return logits[::-1]


def dice_and_cross_entropy(logits: Tensor, truth: Tensor) -> Tensor:
    predicted, voxels = logits.sigmoid(), (0, 2, 3, 4)
    overlap, sizes = (predicted * truth).sum(voxels), predicted.sum(voxels) + truth.sum(voxels)
    dice = (2 * overlap + DICE_SMOOTHING) / (sizes + DICE_SMOOTHING)
    return 1 - dice.mean() + F.binary_cross_entropy_with_logits(logits, truth)


def time_step(options: argparse.Namespace, runtime: Runtime, layout: torch.memory_format) -> dict[str, float]:
    network = DynUNet(options.widths).to(runtime.device, memory_format=layout)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    images = torch.randn(options.batch, CHANNELS, *options.patch, device=runtime.device).to(memory_format=layout)
    truth = (torch.rand(options.batch, REGIONS, *options.patch, device=runtime.device) < 0.1).float()

    def objective(images: Tensor, truth: Tensor) -> Tensor:
        total = images.new_zeros(())
        for level, logits in enumerate(network(images)):
            target = truth[:, :, :: 2**level, :: 2**level, :: 2**level]
            total += dice_and_cross_entropy(logits.float(), target) / 2**level
        return total

    compiled = runtime.compile(objective)

    def step() -> None:
        runtime.begin_iteration()
        with runtime.autocast():
            loss = compiled(images, truth)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return measure(step, runtime, options.repeats) | {"parameters": sum(p.numel() for p in network.parameters())}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.torch_peer.dynunet", description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", required=True)
    parser.add_argument("--patch", type=int, nargs=3, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--precision", choices=PRECISIONS, default="bfloat16")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=torch.cuda.is_available())
    options = parser.parse_args()
    enable_fast_kernels()
    runtime = Runtime.here(options.precision, "reduce-overhead" if options.compile else None)
    steps = []
    for layout in (torch.channels_last_3d, torch.contiguous_format):  # Instance norm has no channels-last kernel.
        steps.append(time_step(options, runtime, layout))
        best = min(steps, key=lambda step: step["seconds"])
        print(json.dumps(runtime.describe() | {"step": best, "layouts": len(steps)}), flush=True)


if __name__ == "__main__":
    main()
