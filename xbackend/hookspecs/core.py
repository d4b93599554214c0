"""The core group, which every backend implements."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from xbackend._base.devices import Device
from xbackend.hookspecs._markers import optional, required

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["CoreHooks", "TensorInfo"]


class TensorInfo(NamedTuple):
    """A tensor's shape, its dtype by numpy's name (`"float32"`, `"bfloat16"`), and its device."""

    shape: tuple[int, ...]
    dtype: str
    device: Device


class CoreHooks(Protocol):
    """Rank, worker info, devices, seeds, unwrapping and tensors. Arguments arrive checked."""

    @required
    def xb_process_group(self) -> tuple[int, int] | None:
        """Return the rank and the world size of the live process group, or None without one."""

    @required
    def xb_worker(self) -> tuple[int, int, int] | None:
        """In a worker of the framework's loader, return its index, the worker count and a seed.

        The seed must change with each new set of workers, and repeat in an equally seeded rerun.
        Return None in any other process.
        """

    @required
    def xb_devices(self) -> list[Device]:
        """Return the visible devices: the CPU, then the accelerators, the preferred type first."""

    @required
    def xb_set_device(self, device: Device) -> None:
        """Make `device`, one of `xb_devices`, the framework's current device."""

    @optional
    def xb_current_device(self) -> Device | None:
        """Return the current device if the program chose it through the framework, else None."""

    @optional
    def xb_virtual_devices(self) -> list[Device] | None:
        """Return devices that tensors can move to but that compute nothing, such as `meta`."""

    @optional
    def xb_device_name(self, device: object) -> str | None:
        """Return the name of a native device object, or None if `device` is not one."""

    @optional
    def xb_native_device(self, device: Device) -> Any:
        """Return what an object's own `.to()` expects for `device`. By default it gets the name."""

    @optional
    def xb_configure(self, deterministic: bool | None, tf32: bool | None) -> None:
        """Switch deterministic kernels and TF32 on or off. None leaves a switch as it is."""

    @required
    def xb_seed(self, seed: int) -> None:
        """Seed the framework's generators, on every device."""

    @required
    def xb_rng_state(self, device: Device) -> dict[str, Any]:
        """Return the state of the generators of the CPU and of `device`, as JSON values."""

    @required
    def xb_set_rng_state(self, state: dict[str, Any], device: Device) -> None:
        """Restore what `xb_rng_state` returned."""

    @required
    def xb_unwrap(self, model: object) -> object | None:
        """Return what one wrapper holds, or None if `model` is no wrapper. Change nothing."""

    @required
    def xb_tensor_types(self) -> tuple[type, ...]:
        """Return the classes of the framework's tensors."""

    @required
    def xb_tensor_info(self, tensors: list[Any]) -> list[TensorInfo]:
        """Describe each tensor."""

    @required
    def xb_move(
        self, tensors: list[Any], device: Device | None, dtype: str | None, non_blocking: bool
    ) -> list[Any]:
        """Return each tensor on `device`, and the floating ones as `dtype`, keeping autograd.

        None leaves the device or the dtype as it is. Return the list itself if nothing changes.
        """

    @optional
    def xb_model_types(self) -> tuple[type, ...] | None:
        """Return the classes of the framework's models. It goes with `xb_move_model`."""

    @optional
    def xb_move_model(self, model: Any, device: Device, dtype: str | None) -> None:
        """Move a model in place, casting only its floating tensors."""

    @required
    def xb_from_numpy(self, arrays: list[NDArray[Any]]) -> list[Any]:
        """Return a CPU tensor of the same dtype for each array; it may share the array's memory.

        The arrays are C-contiguous, writable and in native byte order. None is uint16, uint32 or
        uint64; bfloat16 and fp8 come as `ml_dtypes` types.
        """

    @required
    def xb_to_numpy(self, tensors: list[Any]) -> list[NDArray[Any]]:
        """Return each tensor's values in its own dtype, as a view of its memory where possible."""

    @optional
    def xb_export_dlpack(self, tensors: list[Any]) -> list[Any] | None:
        """Return each tensor in a form that any DLPack consumer reads correctly."""

    @optional
    def xb_import_dlpack(self, tensors: list[Any]) -> list[Any] | None:
        """Return a tensor over the memory of each result of another `xb_export_dlpack`."""

    @optional
    def xb_reduce_tensor(self, tensor: Any) -> tuple[Any, ...] | None:
        """Tell `launch` how to pickle a tensor, as `__reduce__` does; None if its own way works."""
