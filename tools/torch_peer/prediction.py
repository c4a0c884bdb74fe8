"""The whole-volume pass, to labels or to error maps. Images arrive as (scan, x, y, z, channel)."""

import torch
from torch import Tensor, nn

from .networks import fold_batch_norms
from .runtime import Runtime


def network_logits(network: nn.Module, images: Tensor) -> Tensor:
    return network(images.movedim(-1, 1))


def likeliest_class(logits: Tensor) -> Tensor:
    return logits.argmax(1).to(torch.uint8)


def label_error(logits: Tensor, labels: Tensor) -> Tensor:
    return 1 - logits.softmax(1, dtype=torch.float32).gather(1, labels.long().unsqueeze(1)).squeeze(1)


class Predictor:
    def __init__(self, network: nn.Module, runtime: Runtime) -> None:
        self.trained_network = network
        self.runtime = runtime
        # The reductions are compiled apart, so that labels and error maps share one compilation of the network.
        self.network_logits = runtime.compile(network_logits)
        self.likeliest_class = runtime.compile(likeliest_class, mode="default")
        self.label_error = runtime.compile(label_error, mode="default")
        self.adopt_weights()

    def adopt_weights(self) -> None:
        """Catch up with training; call it before predicting whenever steps have been taken."""
        if self.runtime.compile_mode is None:
            self.network = fold_batch_norms(self.trained_network)
        else:
            # The compiler fuses bias, batch norm and ReLU into one kernel, so folding would save nothing.
            self.network = self.trained_network.eval()

    def labels(self, images: Tensor) -> Tensor:
        with self.runtime.without_gradients():
            return self.likeliest_class(self.logits(images))

    def errors(self, images: Tensor, labels: Tensor) -> Tensor:
        with self.runtime.without_gradients():
            return self.label_error(self.logits(images), labels)

    def logits(self, images: Tensor) -> Tensor:
        self.runtime.begin_iteration()
        with self.runtime.autocast():
            return self.network_logits(self.network, images)
