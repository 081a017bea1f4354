"""Local training in PyTorch, with as little overhead as eager mode allows."""

import torch
from torch import Tensor, nn

from experiments.benchmark.pytorch_networks import Shard, as_inputs, trained
from experiments.benchmark.work import LEARNING_RATE, MOMENTUM, Work


class Trainer:
    """Holds a network whose weights and statistics are channels-last views of one vector, `flat`.

    Loading or averaging a model is then a single operation.
    """

    def __init__(self, network: nn.Module, work: Work) -> None:
        for module in network.modules():
            if hasattr(module, "num_batches_tracked"):
                module.num_batches_tracked = None  # unused, and an operation in every step
        self._network, self._work = network, work
        self._parameters = trained(network)
        tensors = [*self._parameters, *filter(torch.is_floating_point, network.buffers())]
        stored = [t.data.permute(0, 2, 3, 1) if t.ndim == 4 else t.data for t in tensors]
        self.flat = torch.cat([values.flatten() for values in stored])
        parts = self.flat.split([values.numel() for values in stored])
        for tensor, values, part in zip(tensors, stored, parts, strict=True):
            view = part.view(values.shape)
            tensor.data = view.permute(0, 3, 1, 2) if view.ndim == 4 else view
        self._weights = [parameter.data for parameter in self._parameters]
        self._velocities = [torch.zeros_like(weight) for weight in self._weights]

    def train(self, start: Tensor, shard: Shard) -> Tensor:
        """Leave the client's model in `flat`; return the sum of its examples' mean losses."""
        self.flat.copy_(start)
        x, y = shard
        size, total, first = self._work.batch_size, torch.zeros((), device=y.device), True
        for _ in range(self._work.epochs):
            order = torch.randperm(len(y), device=y.device)
            images = as_inputs(x.index_select(0, order))
            for inputs, labels in zip(images.split(size), y[order].split(size), strict=True):
                loss = nn.functional.cross_entropy(self._network(inputs), labels)
                # The kernel behind `SGD(fused=True)`, without the optimiser's bookkeeping.
                torch._fused_sgd_(
                    self._weights,
                    torch.autograd.grad(loss, self._parameters),
                    self._velocities,
                    weight_decay=0.0,
                    momentum=MOMENTUM,
                    lr=LEARNING_RATE,
                    dampening=0.0,
                    nesterov=False,
                    maximize=False,
                    is_first_step=first,
                )
                first = False
                total.add_(loss.detach(), alpha=len(labels))
        return total / self._work.epochs

    def accumulate(self, start: Tensor, clients: list[Shard], examples: int, into: Tensor) -> float:
        """Put these clients' part of a round's average in `into`; return their part of its loss."""
        into.zero_()
        loss = 0.0
        for shard in clients:
            loss += self.train(start, shard)
            into.add_(self.flat, alpha=len(shard[1]) / examples)
        return float(loss) / examples
