"""The state group: the primitives under weights, traces and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from xbackend.hookspecs._markers import optional, required

__all__ = ["LayerKind", "LayerParts", "StateHooks", "WeightRule"]

LayerKind: TypeAlias = Literal[
    "linear",
    "bilinear",
    "batch_norm",
    "instance_norm",
    "layer_norm",
    "prelu",
    "rnn",
    "rnn_cell",
    "attention",
    "separate_attention",
    "decoder_layer",
]
"""The layers whose weights differ between torch's layout and Paddle's.

`"separate_attention"` is multi-head attention whose keys or values are not as wide as its queries.
"""


class LayerParts(NamedTuple):
    """What one layer holds.

    Attributes:
        children: Its direct children, under every name that they have.
        tensors: Its own parameters and persistent buffers, under every name that they have.
        kind: Its kind, by its type, or None if its weights are the same in both layouts.
        normalized_shape: The shape that a `"layer_norm"` normalises over.
        placeholders: The names in `tensors` of constant zeros that stand in for an absent bias.
        has_extra_state: Whether its state dict holds something besides `tensors`.
    """

    children: Mapping[str, Any]
    tensors: Mapping[str, Any]
    kind: LayerKind | None = None
    normalized_shape: tuple[int, ...] = ()
    placeholders: frozenset[str] = frozenset()
    has_extra_state: bool = False


@dataclass(frozen=True)
class WeightRule:
    """How one weight of a layer differs between torch's layout and Paddle's.

    One rule serves both directions and both frameworks. Names are relative to the layer, and may
    reach into its children with dots. A rule that names a child renames everything under it.

    Attributes:
        torch: The name in torch's layout.
        paddle: The name in Paddle's layout, if it is another. Several names are equal parts of
            torch's tensor, cut along its first axis.
        transpose: Whether Paddle's tensors have their axes reversed.
        torch_shape: For a weight that is reshaped instead, its shape in torch's layout.
        paddle_shape: And its shape in Paddle's. Each shape may have one -1.
    """

    torch: str
    paddle: str | Sequence[str] | None = None
    _: KW_ONLY
    transpose: bool = False
    torch_shape: tuple[int, ...] | None = None
    paddle_shape: tuple[int, ...] | None = None


class StateHooks(Protocol):
    """Reading, writing and watching a model. It needs the core's model hooks."""

    @required
    def xb_weight_layout(self) -> Literal["torch", "paddle"]:
        """Say whose names and layout the framework's layers follow."""

    @required
    def xb_layer_parts(self, layer: Any) -> LayerParts:
        """Describe one layer, which is no wrapper. Raise for a tensor that has no values yet."""

    @optional
    def xb_weight_rules(self, layer: Any) -> Sequence[WeightRule] | None:
        """Return rules for a layer that you know, or None. They go before those of its kind."""

    @optional
    def xb_unshard(self, model: Any, writable: bool) -> AbstractContextManager[Any] | None:
        """Return None unless the weights of `model`, which may be wrapped, are spread over ranks.

        Otherwise return a context, which every rank enters, in which the layers' tensors have
        their full shapes. If `writable`, what is assigned to them there must last.
        """

    @optional
    def xb_whole_tensor(self, tensor: Any) -> Any:
        """Gather a tensor that is spread over ranks, on every rank. Return None for any other."""

    @optional
    def xb_tensor_address(self, tensor: Any, writable: bool) -> int | None:
        """Return where the values of a whole, C-contiguous CPU tensor start; None for any other.

        They are then read or, if `writable`, overwritten in place, which autograd may need to know.
        """

    @required
    def xb_assign(self, tensor: Any, value: Any) -> None:
        """Copy a whole CPU tensor of the same shape and dtype into `tensor`, outside autograd."""

    @required
    def xb_watch(self, layer: Any, callback: Callable[[Any], None]) -> Callable[[], object]:
        """Hand each output of `layer` to `callback`, until the returned function is called."""

    @required
    def xb_inference(self, model: Any) -> AbstractContextManager[Any]:
        """Return a context in which `model` runs in evaluation mode, eagerly, with no graph.

        Leaving it puts back each layer's own mode, and every buffer.
        """
