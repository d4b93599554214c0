"""Paddle's harness for the contract suite."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import nn

from xbackend.testing import Harness


class _Counting(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = self.create_parameter([2, 2], default_initializer=nn.initializer.Constant(0))
        self.register_buffer("calls", paddle.zeros([1], "int64"))

    def forward(self, x: Any) -> Any:
        self.calls.add_(paddle.ones([1], "int64"))
        paddle.rand([1])
        return x


class _Composite(nn.LayerDict):
    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


class PaddleHarness(Harness):
    """Native Paddle objects."""

    backend = "paddle"

    def tensor(self, array: NDArray[Any]) -> Any:
        return paddle.to_tensor(array, place=paddle.CPUPlace())

    def array(self, tensor: Any) -> Any:
        return tensor.numpy()

    def random(self) -> float:
        return float(paddle.rand([], "float64"))

    def model(self, **children: Any) -> Any:
        return nn.LayerDict(children)

    def wrappers(self) -> list[Callable[[Any], Any]]:
        return [paddle.DataParallel]

    def leaf(self, array: NDArray[Any]) -> Any:
        return paddle.to_tensor(array, stop_gradient=False)

    def native_cpu(self) -> object:
        return paddle.CPUPlace()

    def is_deterministic(self) -> bool | None:
        flag = "FLAGS_cudnn_deterministic"
        return bool(paddle.get_flags(flag)[flag]) if paddle.is_compiled_with_cuda() else None

    def native_loader(
        self, dataset: Any, num_workers: int, worker_init_fn: Callable[[int], None] | None = None
    ) -> Any:
        return paddle.io.DataLoader(dataset, num_workers=num_workers, worker_init_fn=worker_init_fn)

    def linear(self, weight: NDArray[Any], bias: NDArray[Any]) -> Any:
        layer = nn.Linear(*weight.shape[::-1])
        layer.set_state_dict({"weight": weight.T.copy(), "bias": bias})
        return layer

    def batch_norm(self, features: int) -> Any:
        return nn.BatchNorm1D(features)

    def sequential(self, *layers: Any) -> Any:
        return nn.Sequential(*layers)

    def composite(self, forward: Callable[..., Any], **children: Any) -> Any:
        model = _Composite(children)
        model.function = forward
        return model

    def sparse_embedding(self, weight: NDArray[Any]) -> Any:
        if paddle.device.get_available_custom_device():  # which has no sparse kernels
            return None
        layer = nn.Embedding(*weight.shape, sparse=True)
        layer.set_state_dict({"weight": weight})
        return layer

    def counting_layer(self) -> Any:
        return _Counting()

    def grouped_sgd(self, first: Any, second: Any, lr: float, ratio: float) -> Any:
        scaled = {"params": second.parameters(), "learning_rate": ratio}
        return paddle.optimizer.SGD(lr, parameters=[scaled, {"params": first.parameters()}])

    def tracks_gradient(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def join_natively(self, rank: int, world_size: int, port: int) -> None:
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINERS_NUM=str(world_size),
            PADDLE_MASTER=f"127.0.0.1:{port}",
            PADDLE_CURRENT_ENDPOINT="127.0.0.1:0",
            PADDLE_DISTRI_BACKEND="gloo",
        )
        paddle.distributed.init_parallel_env()
