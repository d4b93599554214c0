"""Importing this gives torch one accelerator, `simdev:0`, which computes on the CPU.

Like a real one, it refuses operands from the host. `copies` counts what crosses, in each direction.
"""

from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

from xbackend_torch.harness import TorchHarness

aten = torch.ops.aten
copies = Counter()


class DeviceModule(backend_registration._DummyBackendModule):
    """What torch offers as `torch.simdev`."""

    generator = torch.Generator()

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, index):
        assert index == 0

    def synchronize(self, device=None):
        copies["waits"] += 1

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("simdev", DeviceModule())
DEVICE = torch.device("simdev:0")


class DeviceTensor(torch.Tensor):
    """A tensor that says that it is on the device, and keeps its values in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = (host.shape, host.stride(), host.storage_offset())
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=DEVICE)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"{self.host!r} on {DEVICE}"

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return DeviceTensor(parts["host"])

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.copy_.default:
            return _copy(source=args[1], target=args[0])
        _refuse_host_operands(op, (args, kwargs))
        host_args, host_kwargs = pytree.tree_map(_on_host, (args, kwargs))
        result = op(*host_args, **host_kwargs)
        wanted = kwargs.get("device") or DEVICE
        if wanted.type != DEVICE.type or op is aten._local_scalar_dense.default:
            copies["to host"] += 1
            return result
        result = pytree.tree_map_only(torch.Tensor, DeviceTensor, result)
        if op.__name__.startswith(("_foreach", "_amp_foreach")):  # they alias lists of tensors
            return result
        return return_and_correct_aliasing(op, args, kwargs, result)


def _on_host(value):
    if isinstance(value, torch.device) and value.type == DEVICE.type:
        return torch.device("cpu")
    return value.host if isinstance(value, DeviceTensor) else value


def _refuse_host_operands(op, operands):
    if "index" in op.__name__:  # indices may come from the host, and so may 0-d tensors
        return
    for operand in pytree.tree_leaves(operands):
        if isinstance(operand, torch.Tensor) and operand.is_cpu and operand.dim():
            raise RuntimeError(f"{op} got tensors on two devices, {DEVICE} and cpu")


def _copy(source, target, non_blocking=False):
    if source.device != target.device:
        copies["to host" if target.is_cpu else "to device"] += 1
    _on_host(target).copy_(_on_host(source))
    return target


def _empty(size, *, dtype=None, **_):
    return DeviceTensor(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, *, dtype=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype))


_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
_kernels.impl("empty.memory_format", _empty)
_kernels.impl("empty_strided", _empty_strided)
_kernels.impl("_copy_from", _copy)


def _in_low_precision(op):
    def kernel(*operands):
        dtype = torch.get_autocast_dtype(DEVICE.type)
        with torch.autocast(DEVICE.type, enabled=False):
            return op(*pytree.tree_map_only(torch.Tensor, lambda each: each.to(dtype), operands))

    return kernel


_autocast = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
for _name in ("linear", "matmul", "mm"):
    _autocast.impl(_name, _in_low_precision(getattr(aten, _name).default))
_other_ops = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
_other_ops.fallback(torch.library.fallthrough_kernel)


class SimulatedHarness(TorchHarness):
    """The processes that the suite starts import their harness, and so get the device too."""

    def wrappers(self):
        # DataParallel scatters its input with code that only CUDA builds have.
        return [each for each in super().wrappers() if each is not torch.nn.DataParallel]

    def sparse_embedding(self, weight):
        return None  # the device has no sparse tensors
