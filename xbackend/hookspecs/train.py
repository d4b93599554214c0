"""The train group: the primitives under `xb.train`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from xbackend._base.devices import Device
from xbackend.hookspecs._markers import optional, required

__all__ = [
    "FROZEN_AFFINE",
    "GroupHandle",
    "LayerInfo",
    "OptimizerSpec",
    "OptimizerState",
    "ParameterGroup",
    "ParameterState",
    "TrainHooks",
]

FROZEN_AFFINE = "_xbackend_frozen_affine"
"""The attribute that marks a frozen norm layer, and says whether its parameters are frozen too."""


class GroupHandle:
    """Holds a native group, or None for the whole job, in a way that lets a model be copied.

    A copy shares the group. A group cannot leave its process, so a pickle stands for the whole job.
    """

    def __init__(self, native: Any = None) -> None:
        self.native = native

    def __deepcopy__(self, memo: dict[int, Any]) -> GroupHandle:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupHandle, ()


class LayerInfo(NamedTuple):
    """One layer of a model.

    Attributes:
        children: Its direct children, by name.
        parameters: Its own parameters, by name, without running statistics.
        is_norm: Whether it is a normalisation layer.
        has_statistics: Whether it keeps running statistics.
    """

    children: dict[str, Any]
    parameters: dict[str, Any]
    is_norm: bool
    has_statistics: bool


class ParameterGroup(NamedTuple):
    """Parameters that share a multiple of the base learning rate and a weight decay."""

    parameters: list[Any]
    lr_scale: float
    weight_decay: float


class OptimizerSpec(NamedTuple):
    """An optimizer with torch's arithmetic; `name` is sgd, adam or adamw."""

    name: str
    groups: list[ParameterGroup]
    lr: float
    momentum: float
    betas: tuple[float, float]
    eps: float


class ParameterState(NamedTuple):
    """What an optimizer keeps for one parameter.

    Attributes:
        parameter: The parameter.
        settings: `lr_scale`; for a portable optimizer also `weight_decay`, and `momentum` or
            `betas` and `eps`.
        moments: Its tensors that are shaped like the parameter; none before the first step. The
            portable ones are `momentum_buffer`, `exp_avg`, `exp_avg_sq` and `max_exp_avg_sq`.
        step: For Adam and AdamW, the number of steps taken.
        native: Whatever else the framework keeps. It is None in a state from another framework.
    """

    parameter: Any
    settings: dict[str, Any]
    moments: dict[str, Any]
    step: int | None
    native: dict[str, Any] | None


class OptimizerState(NamedTuple):
    """An optimizer's whole state.

    Attributes:
        kind: If it is portable: `sgd`, `sgd with momentum`, `sgd with nesterov momentum`, `adam`
            or `adamw`, the last two perhaps `with amsgrad`. Otherwise a name for its class.
        is_portable: Whether it can resume on another framework.
        lr: The base learning rate.
        parameters: Each parameter's state.
        native: Whatever else the framework keeps. It is None in a state from another framework.
    """

    kind: str
    is_portable: bool
    lr: float
    parameters: list[ParameterState]
    native: dict[str, Any] | None


class TrainHooks(Protocol):
    """Wrapping, optimizers, autograd switches and freezing. It needs the core's model hooks."""

    @required
    def xb_wrap(
        self, model: Any, strategy: str, device: Device, find_unused_parameters: bool
    ) -> Any:
        """Wrap a model, already on `device`, for a group of two or more; `ddp` or `fsdp`.

        Every rank must start from rank 0's weights. If `xb_place_model` returned True, the model
        is still where it was built.
        """

    @optional
    def xb_wrap_in_group(
        self, model: Any, strategy: str, device: Device, find_unused_parameters: bool, group: Any
    ) -> Any:
        """Do what `xb_wrap` does among the ranks of a native group, starting from its first."""

    @optional
    def xb_place_model(self, model: Any, device: Device, is_to_be_sharded: bool) -> bool | None:
        """Give memory to the tensors of a model that have none, before `wrap` moves the model.

        If the model is to be sharded, you may instead return True, and let `xb_wrap` bring it onto
        the device piece by piece.
        """

    @optional
    def xb_sync_norm(self, layer: Any, group: Any) -> None:
        """Make a batch norm take its statistics over the ranks of a native group, while training.

        `group` is None for the whole job. Leave any other kind of norm layer as it is.
        """

    @optional
    def xb_settle_gradients(self, optimizer: Any) -> None:
        """Average what backward passes have left on this rank alone. Each step begins with it.

        A backend that has this hook also owes that parameters can be frozen and thawed at any time.
        """

    @required
    def xb_is_parallel(self, model: Any) -> bool:
        """Tell whether this very object, not something inside it, synchronises gradients."""

    @required
    def xb_no_sync(self, model: Any) -> AbstractContextManager[Any]:
        """Return a context in which a model that `xb_is_parallel` keeps its gradients local."""

    @required
    def xb_layer_info(self, layer: Any) -> LayerInfo:
        """Describe one layer."""

    @required
    def xb_trainable(self, parameters: list[Any]) -> list[bool]:
        """Tell for each parameter whether it gets gradients."""

    @required
    def xb_set_trainable(self, parameters: list[Any], flag: bool) -> None:
        """Switch gradients on or off for the parameters."""

    @required
    def xb_freeze_statistics(self, layer: Any) -> None:
        """Make a norm layer use its running statistics for good, also after `train()`."""

    @required
    def xb_is_optimizer(self, candidate: object) -> bool:
        """Tell whether the hooks below can work with `candidate`."""

    @required
    def xb_optimizer(self, spec: OptimizerSpec) -> Any:
        """Build a native optimizer."""

    @required
    def xb_clip(self, optimizer: Any, max_norm: float) -> Any:
        """Scale the gradients by `min(1, max_norm / (norm + 1e-6))`; return `norm`, 0-d."""

    @optional
    def xb_unscale(self, optimizer: Any, scale: float) -> bool | None:
        """Divide the gradients by `scale`, and tell whether those on this rank are all finite."""

    @required
    def xb_step(self, optimizer: Any) -> None:
        """Take one step."""

    @required
    def xb_zero_grad(self, optimizer: Any) -> None:
        """Drop the gradients, so that a step skips parameters that get no new one."""

    @required
    def xb_set_lr(self, optimizer: Any, lr: float) -> None:
        """Set the base learning rate. Groups keep their ratios to it, also after a rate of 0."""

    @required
    def xb_optimizer_state(self, optimizer: Any) -> OptimizerState:
        """Describe an optimizer. The moments are its own tensors, which a restore fills."""

    @required
    def xb_prepare_optimizer(self, optimizer: Any, state: OptimizerState) -> Callable[[], None]:
        """Check that an optimizer of the same kind can take `state`; return what applies it.

        `state` may leave parameters out, and has a dtype's name in place of each moment. Applying
        it gives the optimizer tensors of those dtypes, with any values, and no other moments.
        Raise `ValueError` if the state does not fit.
        """

    @required
    def xb_no_grad(self) -> AbstractContextManager[Any]:
        """Return a context in which no graph is recorded."""

    @required
    def xb_autocast(self, device: Device) -> AbstractContextManager[Any] | None:
        """Return a bfloat16 autocast context, or None if it can have no effect on `device`."""

    @optional
    def xb_autocast_float16(self, device: Device) -> AbstractContextManager[Any] | None:
        """Return a float16 autocast context, or None if it can have no effect on `device`."""

    @optional
    def xb_copy_model(self, model: Any) -> Any:
        """Return a deep copy in evaluation mode, which is whole even if `model` is sharded."""

    @optional
    def xb_blend(self, average: Any, model: Any, weight: float) -> None:
        """Move each parameter of `average` by `weight` towards the model's, and copy the buffers.

        `average` came from `xb_copy_model`, and may have another dtype or device. Raise
        `ValueError`, with nothing changed, if the two no longer have the same tensors.
        """

    @required
    def xb_accumulate(self, totals: list[Any], values: list[Any], weight: Any) -> list[Any]:
        """Return `total + value * weight` for each pair, in float64, with no graph and no sync.

        A total is None at first. A value, and the weight, is a number or a one-element tensor.
        A weight of 0, which comes only as a tensor, adds nothing, even to NaN.
        """
