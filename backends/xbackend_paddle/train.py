"""The train hooks on Paddle."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import nn

from xbackend import Device, UnsupportedError, hookimpl
from xbackend.hookspecs.train import LayerInfo, OptimizerSpec, OptimizerState
from xbackend_paddle import optimizer_private as optimizers
from xbackend_paddle import private

_built: weakref.WeakSet[Any] = weakref.WeakSet()
_sharded: weakref.WeakSet[Any] = weakref.WeakSet()
_claimant: weakref.WeakSet[Any] = weakref.WeakSet()  # the one whose settings the parameters carry


@hookimpl
def xb_wrap(model: Any, strategy: str, device: Device, find_unused_parameters: bool) -> Any:
    if strategy == "ddp":
        wrapper = paddle.DataParallel(model, find_unused_parameters=find_unused_parameters)
        private.keep_reducer(wrapper)
        return wrapper
    if device.type == "cpu":
        raise UnsupportedError(
            "Paddle's group sharding needs a GPU, and this process is on the CPU. "
            "Use strategy='ddp', or the torch backend."
        )
    wrapper = private.shard_fully(model, device.type.replace("cuda", "gpu"))
    _sharded.add(wrapper)
    return wrapper


@hookimpl
def xb_is_parallel(model: Any) -> bool:
    return private.inner_attribute(type(model)) is not None


@hookimpl
def xb_no_sync(model: Any) -> AbstractContextManager[Any]:
    # Group sharding has no such switch; it reduces every pass, which adds up to the same.
    context: AbstractContextManager[Any] = getattr(model, "no_sync", nullcontext)()
    return context


@hookimpl
def xb_layer_info(layer: Any) -> LayerInfo:
    has_statistics = isinstance(layer, private.BATCH_NORMS)
    statistics = ("_mean", "_variance") if has_statistics else ()  # Paddle lists them as parameters
    own = layer.named_parameters(include_sublayers=False)
    return LayerInfo(
        dict(layer.named_children()),
        {name: parameter for name, parameter in own if name not in statistics},
        has_statistics or isinstance(layer, private.OTHER_NORMS),
        has_statistics,
    )


@hookimpl
def xb_trainable(parameters: list[Any]) -> list[bool]:
    return [not parameter.stop_gradient for parameter in parameters]


@hookimpl
def xb_set_trainable(parameters: list[Any], flag: bool) -> None:
    for parameter in parameters:
        parameter.trainable = flag


def _back_to_eval(layer: Any, inputs: Any) -> None:
    layer.training = False


@hookimpl
def xb_freeze_statistics(layer: Any) -> None:
    # A parent's train() sets the flag directly, so no method of the layer can stop it.
    layer.register_forward_pre_hook(_back_to_eval)
    layer.training = False
    private.use_global_statistics(layer)


@hookimpl
def xb_is_optimizer(candidate: object) -> bool:
    return isinstance(private.inner_optimizer(candidate), paddle.optimizer.Optimizer)


@hookimpl
def xb_optimizer(spec: OptimizerSpec) -> Any:
    no_decay = 0.0 if spec.name == "adamw" else None  # a coefficient of 0 would still cost time
    groups = [
        {
            "params": group.parameters,
            "learning_rate": group.lr_scale,
            "weight_decay": group.weight_decay or no_decay,
        }
        for group in spec.groups
    ]
    if spec.name != "sgd":
        kind = paddle.optimizer.Adam if spec.name == "adam" else paddle.optimizer.AdamW
        optimizer = kind(spec.lr, *spec.betas, spec.eps, parameters=groups)
    elif spec.momentum:
        optimizer = paddle.optimizer.Momentum(spec.lr, spec.momentum, parameters=groups)
    else:
        optimizer = paddle.optimizer.SGD(spec.lr, parameters=groups)
    _built.add(optimizer)
    _reclaim(optimizer)
    _attach(optimizer)
    return optimizer


def _attach(optimizer: Any) -> None:
    if _sharded:
        for wrapper in _sharded:
            private.attach_optimizer(wrapper, optimizer)


def _reclaim(optimizer: Any) -> None:
    # Paddle keeps a group's rate and decay on its parameters, which other optimizers may share.
    if optimizer not in _claimant and optimizer in _built:
        private.write_group_settings(optimizer)
        _claimant.clear()
        _claimant.add(optimizer)


@hookimpl
def xb_clip(optimizer: Any, max_norm: float) -> Any:
    _attach(optimizer)
    if private.is_group_sharded(optimizer):
        raise UnsupportedError(
            "clip_norm cannot see the whole gradient under Paddle's group sharding. Build the "
            "optimizer with grad_clip=paddle.nn.ClipGradByGlobalNorm(...) instead."
        )
    return nn.utils.clip_grad_norm_(private.optimized_parameters(optimizer), max_norm).reshape([])


@hookimpl
def xb_step(optimizer: Any) -> None:
    _reclaim(optimizer)
    _attach(optimizer)
    optimizer.step()


@hookimpl
def xb_zero_grad(optimizer: Any) -> None:
    if private.is_group_sharded(optimizer):
        optimizer.clear_grad()
        return
    # clear_grad() would leave zeros, so that unused parameters decay, and skips frozen ones.
    for parameter in private.optimized_parameters(optimizer):
        parameter.clear_gradient(False)


@hookimpl
def xb_set_lr(optimizer: Any, lr: float) -> None:
    if private.has_scheduler(optimizer):
        raise UnsupportedError(
            "This optimizer takes its rate from a Paddle scheduler. Step the scheduler, or build "
            "the optimizer with a plain number to use set_lr."
        )
    optimizer.set_lr(lr)


@hookimpl
def xb_optimizer_state(optimizer: Any) -> OptimizerState:
    _reclaim(optimizer)
    return optimizers.describe(optimizer)


@hookimpl
def xb_prepare_optimizer(optimizer: Any, state: OptimizerState) -> Callable[[], None]:
    return optimizers.prepare(optimizer, state)


@hookimpl
def xb_no_grad() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = paddle.no_grad()
    return context


@hookimpl
def xb_autocast(device: Device) -> AbstractContextManager[Any] | None:
    if device.type == "cpu" or not paddle.amp.is_bfloat16_supported():
        return None
    context: AbstractContextManager[Any] = paddle.amp.auto_cast(dtype="bfloat16")
    return context


def _wide(value: Any) -> Any:
    if not isinstance(value, paddle.Tensor):
        return paddle.full([], value, "float64")
    return value.detach().astype("float64").reshape([])


@hookimpl
def xb_accumulate(totals: list[Any], values: list[Any], weight: Any) -> list[Any]:
    wide = _wide(weight)  # a Python factor would be rounded to float32
    terms = [_wide(value) * wide for value in values]
    if isinstance(weight, paddle.Tensor):
        terms = [paddle.where(wide == 0, wide, term) for term in terms]
    return [
        term if total is None else total + term for total, term in zip(totals, terms, strict=True)
    ]
