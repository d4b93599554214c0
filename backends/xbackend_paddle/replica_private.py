"""A DataParallel with a reducer of our own, which takes Paddle's private API.

Paddle's reducer fixes the set of parameters when it is built and cannot be detached. It forgets
what passes under `no_sync` have used, does not see into `recompute`, and cannot be copied.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist

from xbackend.hookspecs.train import GroupHandle
from xbackend_paddle import train_private

_BUCKET_BYTES = 25 << 20
_reshape = paddle._C_ops.reshape  # several times quicker than the method
# In the order of their making, which is the same on every rank.
_live: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()
_serial = itertools.count()


class _Recomputation:
    """Watches `recompute`, whose backward passes run inside the model's and look like its end."""

    has_run = False
    depth = 0

    @classmethod
    @functools.cache
    def watch(cls) -> None:
        layer = importlib.import_module("paddle.distributed.fleet.recompute.recompute")
        forward, backward = layer.RecomputeFunction.forward, layer.RecomputeFunction.backward

        @functools.wraps(forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            cls.has_run = True
            return forward(*args, **kwargs)

        @functools.wraps(backward)
        def nested(*args: Any) -> Any:
            cls.depth += 1
            try:
                return backward(*args)
            finally:
                cls.depth -= 1
                _await_end()  # the inner pass has used up the final hooks

        layer.RecomputeFunction.forward = staticmethod(noted)
        layer.RecomputeFunction.backward = staticmethod(nested)


class _Bucket:
    """Gradients of one dtype that travel together, followed by a flag for each that is present."""

    def __init__(self, parameters: list[Any]) -> None:
        self.parameters = parameters
        self.waiting = len(parameters)
        self._shapes = [list(parameter.shape) for parameter in parameters]
        self._sizes = [*map(math.prod, self._shapes), len(parameters)]

    def send(self, group: Any) -> None:
        dtype = self.parameters[0].dtype
        gradients = [parameter._grad_ivar() for parameter in self.parameters]
        self._present = [gradient is not None for gradient in gradients]
        parts = [
            paddle.zeros([size], dtype)
            if gradient is None
            else _reshape(train_private.dense(gradient, parameter), [size])
            for parameter, gradient, size in zip(
                self.parameters, gradients, self._sizes, strict=False
            )
        ]
        if all(self._present):
            parts.append(paddle.ones([len(parts)], dtype))
        else:
            parts.append(paddle.to_tensor(self._present).astype(dtype))
        self._flat = paddle.concat(parts)
        self._flat.scale_(1 / dist.get_world_size(group))
        self._task = dist.all_reduce(self._flat, group=group, sync_op=False)

    def receive(self) -> None:
        self._task.wait()
        *parts, flags = paddle.split(self._flat, self._sizes)
        # Reading the flags waits for the device, and is needless if this rank has every gradient.
        present = self._present if all(self._present) else flags.astype("bool").tolist()
        for index, parameter in enumerate(self.parameters):
            if present[index]:
                train_private.set_gradient(parameter, _reshape(parts[index], self._shapes[index]))
        del self._flat, self._task


def _buckets(parameters: list[Any]) -> list[_Bucket]:
    found: dict[Any, list[Any]] = {}
    filled: dict[Any, int] = {}
    for parameter in reversed(parameters):  # as gradients arrive, so that sending overlaps
        dtype, size = parameter.dtype, math.prod(parameter.shape) * parameter.element_size()
        filled[dtype] = filled.get(dtype, 0) + size
        found.setdefault((dtype, filled[dtype] // _BUCKET_BYTES), []).append(parameter)
    return [_Bucket(members) for members in found.values()]


class Reducer:
    """Averages gradients in the first backward pass after a forward pass, and the rest on demand.

    Its dicts map ids to parameters, and are filled in an order that is the same on every rank.
    """

    def __init__(self, group: GroupHandle, overlaps: bool) -> None:
        self.group = group
        self._overlaps = overlaps
        self._hooked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._active: dict[int, Any] = {}  # used by a forward pass since their last step
        self._armed: dict[int, Any] = {}  # for the next backward pass to average
        self._owed: dict[int, Any] = {}  # whose gradients may be this rank's alone
        self._layout: tuple[list[Any], list[_Bucket]] = [], []  # of the latest round
        self._round: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        self._sent = 0
        self._failure: BaseException | None = None
        _live[next(_serial)] = self
        _Recomputation.watch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reducer, (self.group, self._overlaps)

    def expect_backward(self, parameters: list[Any], syncs: bool) -> None:
        """Get ready for a pass through these parameters."""
        # Paddle's experts are marked no_sync, since each rank has its own.
        trainable = {
            id(p): p for p in parameters if not (p.stop_gradient or vars(p).get("no_sync"))
        }
        for key in [key for key in trainable if key not in self._hooked]:
            self._hooked[key] = trainable[key]
            hook = functools.partial(_note_gradient, weakref.ref(self), key)
            trainable[key]._register_backward_hook(hook)
        self._active.update(trainable)
        (self._armed if syncs else self._owed).update(trainable)
        if not _Recomputation.depth:
            self._round = []  # a backward pass that raised has left one

    def _note_gradient(self, key: int) -> None:
        if not self._armed:
            if key in self._active and key not in self._owed:
                self._owed.update(self._active)
            return
        if not self._round:
            self._begin_round({**self._owed, **self._armed})
            _await_end()
        # Under recompute a parameter may get several gradients, and nothing tells which is last.
        if self._overlaps and not _Recomputation.has_run and key in self._bucket_of:
            self._bucket_of.pop(key).waiting -= 1
            try:
                while self._sent < len(self._round) and not self._round[self._sent].waiting:
                    self._send_next()
            except BaseException as error:  # Paddle would go on with the pass, the error pending
                self._failure, self._bucket_of = error, {}

    def end_backward(self) -> None:
        """Finish the round that a backward pass has begun, if any."""
        if self._round:
            self._finish_round()
            self._armed = {}

    def _begin_round(self, parameters: dict[int, Any]) -> None:
        outline = [(key, parameter.dtype) for key, parameter in parameters.items()]
        if outline != self._layout[0]:
            self._layout = outline, _buckets([*parameters.values()])
        self._round, self._sent = self._layout[1], 0
        for bucket in self._round:
            bucket.waiting = len(bucket.parameters)
        self._bucket_of = {id(p): bucket for bucket in self._round for p in bucket.parameters}

    def _send_next(self) -> None:
        with train_private.plain_arithmetic():
            self._round[self._sent].send(self.group.native)
        self._sent += 1

    def _finish_round(self) -> None:
        if failure := self._failure:
            self._failure, self._round = None, []
            raise failure
        while self._sent < len(self._round):
            self._send_next()
        with train_private.plain_arithmetic():
            for bucket in self._round:
                bucket.receive()
        self._round, self._bucket_of, self._owed = [], {}, {}

    def settle(self, keys: set[int]) -> None:
        """Average what is still local, if any of it belongs to the parameters with these ids."""
        if not keys.isdisjoint(self._owed):
            self._begin_round(self._owed)
            self._finish_round()
        for key in keys.intersection(self._active):
            del self._active[key]
            self._armed.pop(key, None)


def _note_gradient(reference: weakref.ref[Reducer], key: int) -> None:
    if reducer := reference():  # held weakly, since Paddle's hooks cannot be removed
        reducer._note_gradient(key)


def _await_end() -> None:
    if not _Recomputation.depth:
        paddle.base.core.eager._add_backward_final_hook(_end_backward)


def _end_backward() -> None:
    # In the order of their making: the order in which a pass reaches them depends on its branches.
    for reducer in () if _Recomputation.depth else [*_live.values()]:
        reducer.end_backward()


def settle(parameters: list[Any]) -> None:
    """Average what is still local in the models that these parameters belong to."""
    if _live:
        keys = {*map(id, parameters)}
        for reducer in [*_live.values()]:
            reducer.settle(keys)


def take_from_first_rank(tensors: list[Any], group: Any) -> None:
    """Give tensors the values that they have on the group's first rank. Collective."""
    with paddle.no_grad():
        for tensor in tensors:
            has_values = tensor._is_initialized() and 0 not in tensor.shape
            if has_values and not vars(tensor).get("no_sync"):
                shared = tensor.detach().contiguous()
                dist.broadcast(shared, group.ranks[0] if group else 0, group)
                if not tensor.is_contiguous():
                    tensor.copy_(shared, True)


def parameters_of(model: Any) -> list[Any]:
    """Return a model's parameters, several times quicker than `parameters()`."""
    layers, found = [model], {}
    for layer in layers:
        if layer is not None:
            layers += layer._sub_layers.values()
            for parameter in layer._parameters.values():
                if parameter is not None:
                    found[id(parameter)] = parameter
    return [*found.values()]


def _untraced(method: Callable[[Any], None]) -> Callable[[Any], None]:
    """Make to_static's bytecode translator run a method as it is, on every call."""

    def plain(self: Any) -> None:
        translator = paddle.base.core.set_eval_frame(None)
        try:
            method(self)
        finally:
            paddle.base.core.set_eval_frame(translator)

    return plain


class Replica(paddle.DataParallel):
    """DataParallel that follows freezing and thawing, and leaves no gradient on one rank."""

    def __init__(self, model: Any, find_unused_parameters: bool, group: Any) -> None:
        # DataParallel's own constructor would attach Paddle's reducer.
        paddle.nn.Layer.__init__(self, f"{model.full_name()}_data_parallel")
        self._layers = model
        self.find_unused_parameters = find_unused_parameters
        self.grad_need_sync = True
        # Ranks with different branches would send at different moments, between other collectives.
        self._averager = Reducer(GroupHandle(group), overlaps=not find_unused_parameters)
        take_from_first_rank([*model.parameters(), *model.buffers()], group)
        self._shared = len(model.parameters())

    @property
    def group(self) -> Any:
        """The ranks that train this model."""
        return self._averager.group.native or dist.collective._get_default_group()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._expect_backward()
        return self._layers(*inputs, **kwargs)

    @_untraced
    def _expect_backward(self) -> None:
        if paddle.is_grad_enabled():
            parameters = parameters_of(self._layers)
            if len(parameters) != self._shared:  # layers were added, each rank with its own values
                take_from_first_rank([p for p in parameters if not p.stop_gradient], self.group)
                self._shared = len(parameters)
            self._averager.expect_backward(parameters, self.grad_need_sync)
