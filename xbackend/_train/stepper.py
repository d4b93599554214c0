"""The order of work in an optimizer's step, and the decision to skip one."""

from __future__ import annotations

import math
import warnings
import weakref
from typing import Any

from xbackend._base.arguments import kind_of, real_number, switch
from xbackend._base.errors import InvalidTypeError
from xbackend._dist.ranks import Ranks
from xbackend._runtime import Runtime
from xbackend._train.scaler import Scaler, record_of

_SKIPS_BEFORE_WARNING = 50


class Stepper:
    """Takes the steps of one backend's optimizers."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._settles = runtime.implements("xb_settle_gradients")
        self._skips: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self._runtime,)

    def step(
        self,
        optimizer: Any,
        clip_norm: float | None,
        scaler: Scaler | None,
        skip_nonfinite: bool,
        group: Any,
    ) -> Any:
        """Do `Train.step`."""
        hooks = self._runtime.hooks
        if clip_norm is not None and clip_norm != math.inf:
            clip_norm = real_number("clip_norm", clip_norm, above=0)
        if scaler is not None and not isinstance(scaler, Scaler):
            raise InvalidTypeError(
                f"scaler must come from xb.train.scaler(), not be a {kind_of(scaler)}."
            )
        if skip_nonfinite is not False:
            skip_nonfinite = switch("skip_nonfinite", skip_nonfinite)
        if self._settles:
            hooks.xb_settle_gradients(optimizer=optimizer)
        may_skip = scaler is not None or skip_nonfinite
        skips = may_skip and self._has_overflowed(optimizer, scaler, group)
        norm = None if clip_norm is None else hooks.xb_clip(optimizer=optimizer, max_norm=clip_norm)
        if not skips:
            hooks.xb_step(optimizer=optimizer)
        hooks.xb_zero_grad(optimizer=optimizer)
        return norm

    def _has_overflowed(self, optimizer: Any, scaler: Scaler | None, group: Any) -> bool:
        """Unscale the gradients, and tell whether any rank has one that is not finite."""
        self._runtime.require_hook("xb_unscale", "skip_nonfinite")
        ranks = Ranks(self._runtime, "step", group=group)
        scale = 1.0 if scaler is None else record_of(scaler).factor_in_gradients()
        overflowed = ranks.any(not self._runtime.hooks.xb_unscale(optimizer=optimizer, scale=scale))
        if scaler is not None:
            record_of(scaler).note_step(overflowed)
        self._skips[optimizer] = self._skips.get(optimizer, 0) + 1 if overflowed else 0
        if self._skips[optimizer] == _SKIPS_BEFORE_WARNING:
            warnings.warn(
                f"The last {_SKIPS_BEFORE_WARNING} steps of this {type(optimizer).__name__} were "
                "all skipped for gradients that are not finite, so it trains nothing. Check the "
                "loss and the weights for NaN, and that a scaler's update() follows each step.",
                RuntimeWarning,
                stacklevel=4,
            )
        return overflowed
