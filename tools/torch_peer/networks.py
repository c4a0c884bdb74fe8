"""The V-Net, DeepMedic and HighResNet, for four input channels and four classes."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS = 4
CLASSES = 4


def norm_relu(width: int) -> tuple[nn.Module, nn.Module]:
    return nn.BatchNorm3d(width, eps=1e-3, momentum=0.01), nn.ReLU(inplace=True)


def conv(inputs: int, outputs: int, size: int = 3, *, dilation: int = 1, bias: bool = True) -> nn.Conv3d:
    return nn.Conv3d(inputs, outputs, size, padding=dilation * (size // 2), dilation=dilation, bias=bias)


def keep_dtype(x: Tensor) -> torch.autocast:
    """Stop autocast from widening pooling and upsampling to float32, which only adds memory traffic."""
    return torch.autocast(x.device.type, enabled=False)


def upsample(x: Tensor) -> Tensor:
    """Repeat each voxel twice along each axis."""
    if torch.compiler.is_compiling():
        # The gradient of a broadcast compiles to a plain sum; that of `interpolate` can become a scatter.
        batch, width, depth, rows, columns = x.shape
        repeated = x.movedim(1, -1)[:, :, None, :, None, :, None].expand(-1, -1, 2, -1, 2, -1, 2, -1)
        return repeated.reshape(batch, 2 * depth, 2 * rows, 2 * columns, width).movedim(-1, 1)
    with keep_dtype(x):
        return F.interpolate(x, scale_factor=2.0)


class EncoderBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [*norm_relu(inputs), nn.Conv3d(inputs, width, 2, stride=2)]
        for _ in range(2):
            layers += [*norm_relu(width), conv(width, width)]
        self.main = nn.Sequential(*layers)
        self.shortcut = conv(inputs, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        with keep_dtype(x):
            pooled = F.max_pool3d(x, 2)
        return self.main(x).add_(self.shortcut(pooled))


class DecoderBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(*norm_relu(inputs))
        self.narrow = conv(inputs, width)
        self.merge = nn.Sequential(*norm_relu(2 * width), conv(2 * width, width), *norm_relu(width), conv(width, width))
        self.shortcut = conv(inputs, width, 1)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        both = torch.cat([self.narrow(upsample(self.activate(x))), skip], dim=1)
        # A 1³ convolution commutes with repetition, so it runs first, on an eighth of the voxels.
        return self.merge(both).add_(upsample(self.shortcut(x)))


class VNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        levels = list(pairwise((8, 16, 32, 64, 128)))
        self.stem = nn.Sequential(conv(CHANNELS, 8), *norm_relu(8), conv(8, 8))
        self.stem_shortcut = conv(CHANNELS, 8, 1)
        self.encoder = nn.ModuleList(EncoderBlock(narrow, wide) for narrow, wide in levels)
        self.decoder = nn.ModuleList(DecoderBlock(wide, narrow) for narrow, wide in reversed(levels))
        self.head = nn.Sequential(*norm_relu(8), conv(8, 8), *norm_relu(8))
        self.classifier = conv(8, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        features = [self.stem(images).add_(self.stem_shortcut(images))]
        for block in self.encoder:
            features.append(block(features[-1]))
        x = features.pop()
        for block in self.decoder:
            x = block(x, features.pop())
        return self.classifier(self.head(x))


def conv_stack(*widths: int, size: int) -> nn.Sequential:
    """Convolution, batch norm and ReLU from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [conv(inputs, outputs, size, bias=False), *norm_relu(outputs)]
    return nn.Sequential(*layers)


class DeepMedic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (CHANNELS, 30, 30, 40, 40, 40, 40, 50, 50)
        self.fine = conv_stack(*widths, size=3)
        self.coarse = conv_stack(*widths, size=3)
        self.head = conv_stack(100, 150, 150, size=1)
        self.classifier = conv(150, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        # The CPU has no bfloat16 average pool; on four channels the detour costs next to nothing.
        pooled = F.avg_pool3d(images.float(), 2).contiguous(memory_format=torch.channels_last_3d)
        context = upsample(self.coarse(pooled))
        return self.classifier(self.head(torch.cat([self.fine(images), context], dim=1)))


class DilatedBlock(nn.Module):
    def __init__(self, inputs: int, width: int, dilation: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *norm_relu(inputs),
            conv(inputs, width, dilation=dilation, bias=False),
            *norm_relu(width),
            conv(width, width, dilation=dilation, bias=False),
        )
        self.margin = (width - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x.movedim(1, -1), (self.margin, self.margin)).movedim(-1, 1) if self.margin else x
        return self.main(x).add_(shortcut)


class HighResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        dilations = {16: 1, 32: 2, 64: 4}
        self.stem = conv_stack(CHANNELS, 16, size=3)
        self.blocks = nn.Sequential(
            *(DilatedBlock(inputs, width, dilations[width]) for inputs, width in pairwise(widths))
        )
        self.head = conv_stack(64, 80, size=1)
        self.classifier = conv(80, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.head(self.blocks(self.stem(images))))


NETWORKS: dict[str, type[nn.Module]] = {"vnet": VNet, "deepmedic": DeepMedic, "highresnet": HighResNet}
PARAMETER_COUNTS = {"vnet": 2_026_548, "deepmedic": 662_064, "highresnet": 810_404}
SIDE_MULTIPLES = {"vnet": 16, "deepmedic": 2, "highresnet": 1}


def build_network(name: str, device: torch.device) -> nn.Module:
    network = NETWORKS[name]()
    count = sum(parameter.numel() for parameter in network.parameters())
    assert count == PARAMETER_COUNTS[name], f"{name} has {count:,} parameters, not {PARAMETER_COUNTS[name]:,}"
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network.to(device, memory_format=torch.channels_last_3d)


def penalised_kernels(network: nn.Module) -> list[Tensor]:
    """Every convolution kernel but the classifier's."""
    return [
        layer.weight for name, layer in network.named_modules() if isinstance(layer, nn.Conv3d) and name != "classifier"
    ]


def fold_batch_norms(network: nn.Module) -> nn.Module:
    """A copy for prediction, with each batch norm that directly follows a convolution merged into it."""
    folded = copy.deepcopy(network).eval()
    for stack in [module for module in folded.modules() if isinstance(module, nn.Sequential)]:
        for position, (first, second) in enumerate(pairwise(list(stack))):
            if isinstance(first, nn.Conv3d) and isinstance(second, nn.BatchNorm3d):
                stack[position] = nn.utils.fuse_conv_bn_eval(first, second)
                stack[position + 1] = nn.Identity()
    return folded.to(memory_format=torch.channels_last_3d)
