"""`xb.train`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from xbackend._base.arguments import kind_of, one_of, real_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from xbackend._dist.world import world_of
from xbackend._model.tree import named_layers, require_model
from xbackend._runtime import Runtime
from xbackend._runtime.mover import float_name
from xbackend._train.param_groups import group_parameters
from xbackend.hookspecs.train import OptimizerSpec

# Kept on a frozen norm layer, so that copies have it too: whether its parameters are frozen.
_FROZEN_AFFINE = "_xbackend_frozen_affine"


class Train:
    """Wrapping, optimizers and freezing. Calls are local unless they say otherwise."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._hooks = runtime.hooks
        self._identity = runtime.identity
        self._placement = runtime.placement
        self._optimizer_types: set[type] = set()

    def wrap(
        self, model: Any, strategy: str = "ddp", *, find_unused_parameters: bool = False
    ) -> Any:
        """Move `model` onto `xb.device`, and make it train across the job. Collective.

        Every rank starts from rank 0's weights. With one process, or if it is already wrapped, the
        model itself is returned. Build the optimizer afterwards.

        Args:
            model: A native model.
            strategy: `"ddp"` replicates the model; `"fsdp"` shards it (on Paddle, on GPUs only).
            find_unused_parameters: For `ddp`: allow parameters that some step does not use.
        """
        one_of("strategy", strategy, ("ddp", "fsdp"))
        require_model(self._runtime, model)
        if self._parallel_part(model) is not None:
            return model
        device = self._placement.own()
        self._hooks.xb_move_model(model=model, device=device, dtype=None)
        if self._identity.rank_and_size()[1] == 1:
            return model
        shapes = world_of(self._runtime).exchange("wrap", lambda: self._shapes(model))
        for rank, other in enumerate(shapes):
            if other != shapes[0]:  # Paddle would abort, or broadcast garbage
                raise InvalidValueError(
                    f"The model on rank {rank} has other parameters, or other frozen ones, than on "
                    "rank 0. Build the same model on every rank."
                )
        return self._hooks.xb_wrap(
            model=model,
            strategy=strategy,
            device=device,
            find_unused_parameters=find_unused_parameters,
        )

    def optimizer(
        self,
        model: Any,
        name: str,
        *,
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        no_decay: Iterable[str] = (),
        groups: Iterable[Mapping[str, Any]] = (),
    ) -> Any:
        """Build a native optimizer that does torch's arithmetic on every backend.

        Args:
            model: The model, wrapped or not. Frozen parameters are included, and skipped while
                they get no gradient.
            name: `"sgd"`, `"adam"` or `"adamw"`.
            lr: The base learning rate.
            weight_decay: L2 for `sgd` and `adam`, decoupled for `adamw`.
            momentum: For `sgd`.
            betas: For `adam` and `adamw`.
            eps: For `adam` and `adamw`.
            no_decay: `"bias"`, and `"norm"` for norm layers. These never decay, in any group.
            groups: Mappings of `params`, a regular expression searched for in the unwrapped
                parameter names, and optionally `lr_scale` and `weight_decay`. The first match wins.
        """
        name = one_of(
            "name", name.lower() if isinstance(name, str) else name, ("sgd", "adam", "adamw")
        )
        if real_number("momentum", momentum, at_least=0) and name != "sgd":
            raise InvalidValueError(f"{name} has no momentum. Set betas[0] instead.")
        pair = (
            [real_number("A beta", beta, at_least=0) for beta in betas]
            if isinstance(betas, Iterable)
            else []
        )
        if len(pair) != 2 or max(pair) >= 1:
            raise InvalidValueError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")
        decay = real_number("weight_decay", weight_decay, at_least=0)
        spec = OptimizerSpec(
            name,
            group_parameters(self._runtime, model, decay, no_decay, groups),
            real_number("lr", lr, at_least=0),
            float(momentum),
            (pair[0], pair[1]),
            real_number("eps", eps, at_least=0),
        )
        return self._hooks.xb_optimizer(spec=spec)

    def step(self, optimizer: Any, *, clip_norm: float | None = None) -> Any:
        """Clip this optimizer's gradients to a total norm, step, and clear them.

        Clipping is collective under `fsdp`.

        Returns:
            The norm before clipping as a 0-d tensor, or None without `clip_norm`.
        """
        self._require_optimizer(optimizer)
        norm = None
        if clip_norm is not None:
            limit = (
                clip_norm
                if clip_norm == float("inf")
                else real_number("clip_norm", clip_norm, above=0)
            )
            norm = self._hooks.xb_clip(optimizer=optimizer, max_norm=limit)
        self._hooks.xb_step(optimizer=optimizer)
        self._hooks.xb_zero_grad(optimizer=optimizer)
        return norm

    def zero_grad(self, optimizer: Any) -> None:
        """Drop the gradients of this optimizer's parameters."""
        self._require_optimizer(optimizer)
        self._hooks.xb_zero_grad(optimizer=optimizer)

    def set_lr(self, optimizer: Any, lr: float) -> None:
        """Set the base learning rate. Groups keep their ratios, also through a rate of 0."""
        self._require_optimizer(optimizer)
        self._hooks.xb_set_lr(optimizer=optimizer, lr=real_number("lr", lr, at_least=0))

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        """Record no graph. A context or a decorator."""
        with self._hooks.xb_no_grad():
            yield

    def no_sync(self, model: Any, enabled: bool = True) -> AbstractContextManager[Any]:
        """Return a context that keeps gradients on this rank. Put the forward pass in it too."""
        require_model(self._runtime, model)
        parallel = self._parallel_part(model) if enabled else None
        return nullcontext() if parallel is None else self._hooks.xb_no_sync(model=parallel)

    def autocast(self, dtype: object) -> AbstractContextManager[Any]:
        """Return a mixed-precision context for `"bfloat16"`; `"float32"` or None does nothing."""
        name = "float32" if dtype is None else float_name(dtype)
        if name == "float32":
            return nullcontext()
        if name != "bfloat16":
            raise _RefusedDtypeError(
                f"autocast does not take {name}: xbackend has no loss scaling, without which "
                "float16 gradients vanish. Use 'bfloat16'."
            )
        device = self._placement.own()
        context = self._hooks.xb_autocast(device=device)
        if context is None:
            warnings.warn(
                f"autocast has no effect with {self._runtime.name} on {device}; "
                "the block runs in float32.",
                RuntimeWarning,
                stacklevel=2,
            )
        return context or nullcontext()

    def set_trainable(self, model: Any, flag: bool) -> None:
        """Switch gradients on or off. Norm statistics and frozen norms are left alone."""
        self._hooks.xb_set_trainable(parameters=self._parameters(model), flag=bool(flag))

    @contextmanager
    def frozen(self, model: Any) -> Iterator[None]:
        """Switch the model's gradients off for a block, then put each flag back as it was."""
        parameters = self._parameters(model)
        flags = self._hooks.xb_trainable(parameters=parameters)
        trainable = [p for p, flag in zip(parameters, flags, strict=True) if flag]
        self._hooks.xb_set_trainable(parameters=trainable, flag=False)
        try:
            yield
        finally:
            self._hooks.xb_set_trainable(parameters=parameters, flag=False)
            self._hooks.xb_set_trainable(parameters=trainable, flag=True)

    def freeze_norms(self, model: Any, *, affine: bool = True) -> None:
        """Freeze the layers that keep running statistics, for good: `model.train()` leaves them.

        Call it before `wrap`. With `affine`, their weights and biases are frozen too.
        """
        for _, layer, info in named_layers(self._runtime, model):
            if info.has_statistics:
                if not hasattr(layer, _FROZEN_AFFINE):
                    self._hooks.xb_freeze_statistics(layer=layer)
                setattr(layer, _FROZEN_AFFINE, affine or getattr(layer, _FROZEN_AFFINE, False))
                if affine:
                    self._hooks.xb_set_trainable(parameters=[*info.parameters.values()], flag=False)

    def frozen_norms(self, model: Any) -> list[str]:
        """Return the names of the layers that `freeze_norms` has frozen."""
        layers = named_layers(self._runtime, model)
        return [name for name, layer, _ in layers if hasattr(layer, _FROZEN_AFFINE)]

    def _parameters(self, model: Any) -> list[Any]:
        return [
            parameter
            for _, layer, info in named_layers(self._runtime, model)
            if not getattr(layer, _FROZEN_AFFINE, False)
            for parameter in info.parameters.values()
        ]

    def _shapes(self, model: Any) -> list[Any]:
        parameters = self._parameters(model)
        flags = self._hooks.xb_trainable(parameters=parameters)
        if not any(flags):
            raise InvalidValueError(
                "This model has no trainable parameters, so there is nothing to synchronise. "
                "Place it with xb.move(model) instead."
            )
        return [flags, [info[:2] for info in self._hooks.xb_tensor_info(tensors=parameters)]]

    def _parallel_part(self, model: Any) -> Any:
        chain = self._runtime.wrapper_chain(model)
        return next((part for part in chain if self._hooks.xb_is_parallel(model=part)), None)

    def _require_optimizer(self, optimizer: Any) -> None:
        kind = type(optimizer)
        if kind not in self._optimizer_types:
            if not self._hooks.xb_is_optimizer(candidate=optimizer):
                raise InvalidTypeError(
                    f"Expected a {self._runtime.name} optimizer, not a {kind_of(optimizer)}. "
                    "Build one with xb.train.optimizer()."
                )
            self._optimizer_types.add(kind)


class _RefusedDtypeError(UnsupportedError, ValueError):
    """A dtype that is both a bad value and a missing feature."""
