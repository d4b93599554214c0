"""A DistributedDataParallel that follows changes to its model, and leaves no gradient behind.

torch's own fixes the set of parameters when it is built, and averages only in the first backward
pass after a forward pass. Mending either takes its private API.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from xbackend.hookspecs.train import GroupHandle
from xbackend_torch.gradients import average_gradients
from xbackend_torch.train_errors import ModelStateError

# In the order of their making, which is the same on every rank.
_live: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()
_serial = itertools.count()


class _Ledger:
    """Which gradients the native reducer will average, and whether others are still local.

    Attributes:
        reduced: The parameters that the reducer was built for, by id.
        active: Those that a forward pass has used since their last step.
        expected: Those whose next gradient the reducer is waiting for.
        is_unsent: Whether there are local gradients, which the reducer's next round will take.
        is_missed: Whether there are local gradients that it may not take.
    """

    def __init__(self, finds_unused: bool) -> None:
        self.finds_unused = finds_unused
        self.reduced: set[int] = set()
        self.active: set[int] = set()
        self.expected: set[int] = set()
        self.is_unsent = self.is_missed = False
        self._watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def watch(self, parameters: list[Any]) -> None:
        """Start over with a reducer for these parameters."""
        self.reduced, self.expected = {*map(id, parameters)}, set()
        self.is_missed |= self.is_unsent
        for parameter in parameters:
            if id(parameter) not in self._watched:
                self._watched[id(parameter)] = parameter
                hook = functools.partial(_note_gradient, weakref.ref(self))
                parameter.register_post_accumulate_grad_hook(hook)

    def note(self, key: int) -> None:
        """Record that a parameter has got a gradient."""
        if key in self.expected:
            if self.finds_unused and len(self.expected) == len(self.reduced):
                torch.autograd.Variable._execution_engine.queue_callback(self.expected.clear)
            self.expected.remove(key)
            self.is_unsent = False
        elif key in self.active:
            self.is_unsent = True
            self.is_missed |= key not in self.reduced


def _note_gradient(reference: weakref.ref[_Ledger], parameter: Any) -> None:
    if ledger := reference():
        ledger.note(id(parameter))


def _parameters_of(module: Any) -> dict[int, Any]:
    """Return a module's parameters by id, several times quicker than `parameters()`."""
    layers, found = [module], {}
    for layer in layers:
        if layer is not None:
            layers += layer._modules.values()
            for parameter in layer._parameters.values():
                if parameter is not None:
                    found[id(parameter)] = parameter
    return found


def _outline(trainable: list[Any]) -> list[Any]:
    """Return what changes whenever a reducer for these parameters stops working."""
    # A cast or a move, even there and back, replaces the autograd nodes that the reducer watches.
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(trainable[0]).node
    return [node, *((id(parameter), parameter.dtype) for parameter in trainable)]


class Replica(nn.parallel.DistributedDataParallel):
    """DDP that builds its reducer anew when parameters are frozen, thawed, cast or added.

    Its gradient buckets are the same in every step. DDP would lay them out anew after the first,
    and a gradient's place decides the order of its sum, so a resumed run would round differently.
    """

    reducer: Any

    def __init__(self, module: Any, find_unused_parameters: bool, group: Any) -> None:
        # DDP refuses a model that is wholly frozen.
        is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
        floating = (p for p in module.parameters() if p.is_floating_point())
        lent = [*itertools.islice(floating, int(is_frozen))]
        try:
            for parameter in lent:
                parameter.requires_grad_(True)
            super().__init__(
                module, process_group=group, find_unused_parameters=find_unused_parameters
            )
            self._group = GroupHandle(group)
            self._begin()
            self._adopt_reducer(self._trainable())
        finally:
            for parameter in lent:
                parameter.requires_grad_(False)

    def _begin(self) -> None:
        self._ledger = _Ledger(self.find_unused_parameters)
        self._built_for: list[Any] = []
        self._shared = weakref.WeakValueDictionary(_parameters_of(self.module))
        _live[next(_serial)] = self

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("process_group", "reducer", "logger", "_ledger", "_built_for", "_shared")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(
            self, state
        )  # the reducer waits for a forward pass: copying is local
        self.process_group = self._group.native or dist.group.WORLD
        self.reducer = self.logger = None
        self._begin()

    def _ddp_init_helper(self, parameters: list[Any], sparse: list[bool], *_: Any) -> None:
        order = 1 if self.find_unused_parameters else -1  # as gradients arrive, so sending overlaps
        names = self._build_debug_param_to_name_mapping(parameters[::order])
        super()._ddp_init_helper(parameters[::order], sparse[::order], names, self.static_graph)

    def _trainable(self) -> list[Any]:
        ignored = set()
        if self.parameters_to_ignore:
            named = self.module.named_parameters(remove_duplicate=False)
            ignored = {id(p) for name, p in named if name in self.parameters_to_ignore}
        found = _parameters_of(self.module).items()
        return [p for key, p in found if p.requires_grad and key not in ignored]

    def _adopt_reducer(self, trainable: list[Any]) -> None:
        if not self.find_unused_parameters:  # with which the buckets are fixed anyway
            self.reducer._push_all_rebuilt_params()
            self._has_rebuilt_buckets = self.reducer._rebuild_buckets()
        self._built_for = _outline(trainable)
        self._ledger.watch(trainable)

    def _rebuild_reducer(self, trainable: list[Any]) -> None:
        if self.reducer is not None:
            self.reducer._remove_autograd_hooks()
        self.reducer = self.logger = None  # which frees the old buckets first
        self.process_group = self._group.native or dist.group.WORLD
        if added := [p.detach() for p in trainable if id(p) not in self._shared]:
            dist._broadcast_coalesced(self.process_group, added, self.broadcast_bucket_size, 0)
            self._shared.update({id(parameter): parameter for parameter in trainable})
        listing = getattr(
            self, "_build_params_for_reducer", None
        )  # its name depends on the version
        self._ddp_init_helper(*(listing or self._build_parameters_for_reducer)())
        for hook, state in self._comm_hooks:
            dist._register_comm_hook(self.reducer, state, hook)
        self._adopt_reducer(trainable)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _expect_backward(self) -> bool:
        """Get ready for a pass that records a graph. Tell whether anything in it is trainable."""
        if not (trainable := self._trainable()):
            return False
        if _outline(trainable) != self._built_for:
            self._rebuild_reducer(trainable)
        ledger = self._ledger
        ledger.active |= ledger.reduced
        if self.require_backward_grad_sync:
            ledger.expected = set(ledger.reduced)
        else:
            ledger.is_unsent = True
        return True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or self._expect_backward():
            return super().forward(*inputs, **kwargs)
        return self.module(*inputs, **kwargs)

    def _require_whole_round(self) -> None:
        ledger = self._ledger
        if self.find_unused_parameters or not 0 < len(ledger.expected) < len(ledger.reduced):
            return
        try:
            self._check_reducer_finalized()
        except RuntimeError:
            named = self.module.named_parameters()
            unused = [name for name, parameter in named if id(parameter) in ledger.expected]
            raise ModelStateError(
                f"{len(unused)} trainable parameters got no gradient, such as {unused[0]!r}, so "
                "the ranks have not averaged theirs. Freeze them, or pass "
                "find_unused_parameters=True to xb.train.wrap."
            ) from None

    def _forget_local_passes(self) -> None:
        # The reducer remembers which parameters they used, and would ask for those gradients.
        if self.find_unused_parameters and self._ledger.is_unsent:
            self._built_for = []


def _replicas_of(parameters: list[Any]) -> Iterator[tuple[Replica, set[int]]]:
    if _live:
        keys = {*map(id, parameters)}
        for replica in [*_live.values()]:
            if not keys.isdisjoint(replica._ledger.active):
                yield replica, keys


def settle(parameters: list[Any]) -> None:
    """Average what is still local in the models that these parameters belong to."""
    for replica, keys in _replicas_of(parameters):
        replica._require_whole_round()
        ledger = replica._ledger
        if ledger.is_unsent or ledger.is_missed:
            used = [p for key, p in _parameters_of(replica.module).items() if key in ledger.active]
            average_gradients(used, replica.process_group)
            replica._forget_local_passes()
            ledger.is_unsent = ledger.is_missed = False
        ledger.active -= keys


def note_dropped_gradients(parameters: list[Any]) -> None:
    """Tell the models that these parameters belong to that their gradients are gone."""
    for replica, _ in _replicas_of(parameters):
        replica._forget_local_passes()
