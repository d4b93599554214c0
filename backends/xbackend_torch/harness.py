"""torch's harness for the contract suite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from xbackend.testing import Harness


class _Counting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.zeros(2, 2))
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64))

    def forward(self, x: Any) -> Any:
        self.calls.add_(1)
        torch.rand(1)
        return x


class _Composite(nn.ModuleDict):
    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


class TorchHarness(Harness):
    """Native torch objects."""

    backend = "torch"

    def tensor(self, array: NDArray[Any]) -> Any:
        return torch.tensor(array)

    def array(self, tensor: Any) -> Any:
        return tensor.detach().cpu().numpy()

    def random(self) -> float:
        return float(torch.rand((), dtype=torch.float64))

    def model(self, **children: Any) -> Any:
        return nn.ModuleDict(children)

    def wrappers(self) -> list[Callable[[Any], Any]]:
        return [nn.DataParallel, lambda model: torch.compile(model, backend="eager")]

    def leaf(self, array: NDArray[Any]) -> Any:
        return torch.tensor(array, requires_grad=True)

    def native_cpu(self) -> object:
        return torch.device("cpu")

    def is_deterministic(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())

    def native_loader(
        self, dataset: Any, num_workers: int, worker_init_fn: Callable[[int], None] | None = None
    ) -> Any:
        return torch.utils.data.DataLoader(
            dataset, num_workers=num_workers, worker_init_fn=worker_init_fn
        )

    def linear(self, weight: NDArray[Any], bias: NDArray[Any]) -> Any:
        layer = nn.Linear(*weight.shape[::-1])
        layer.load_state_dict({"weight": self.tensor(weight), "bias": self.tensor(bias)})
        return layer

    def batch_norm(self, features: int) -> Any:
        return nn.BatchNorm1d(features)

    def sequential(self, *layers: Any) -> Any:
        return nn.Sequential(*layers)

    def composite(self, forward: Callable[..., Any], **children: Any) -> Any:
        model = _Composite(children)
        model.function = forward
        return model

    def sparse_embedding(self, weight: NDArray[Any]) -> Any:
        return nn.Embedding.from_pretrained(self.tensor(weight), freeze=False, sparse=True)

    def counting_layer(self) -> Any:
        return _Counting()

    def grouped_sgd(self, first: Any, second: Any, lr: float, ratio: float) -> Any:
        groups = [{"params": second.parameters(), "lr": lr * ratio}, {"params": first.parameters()}]
        return torch.optim.SGD(groups, lr=lr)

    def tracks_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def join_natively(self, rank: int, world_size: int, port: int) -> None:
        address = f"tcp://127.0.0.1:{port}"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=world_size)
