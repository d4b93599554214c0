"""The core group's contract for moving and converting tensors."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict, UserDict, defaultdict, deque
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

from xbackend._backend import runtime_of
from xbackend._base.dtypes import dtype_named
from xbackend._runtime.conversion import SHARED_DTYPES
from xbackend.testing._contract.base import Contract, offered, refused


class Pair(NamedTuple):
    """A named tuple for batches."""

    x: Any
    y: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """A dataclass for batches."""

    x: Any
    y: Any = "tag"


class _SelfMover:
    """Moves itself in place, as Hugging Face's BatchEncoding does."""

    def __init__(self, x: Any) -> None:
        self.data, self.told = {"x": x}, None

    def to(self, device: Any) -> _SelfMover:
        self.data["moved"], self.told = True, device
        return self


_NESTS: dict[str, tuple[Any, Any]] = {
    "dict": (lambda t: {"x": t, "y": "tag"}, lambda n: n["x"]),
    "list": (lambda t: ["tag", [t]], lambda n: n[1][0]),
    "tuple": (lambda t: (None, (t,)), lambda n: n[1][0]),
    "named tuple": (lambda t: Pair(t, 1), lambda n: n.x),
    "dataclass": (Record, lambda n: n.x),
    "namespace": (lambda t: SimpleNamespace(x=t), lambda n: n.x),
    "OrderedDict": (lambda t: OrderedDict(x=t), lambda n: n["x"]),
    "defaultdict": (lambda t: defaultdict(list, x=t), lambda n: n["x"]),
    "UserDict": (lambda t: UserDict(x=t), lambda n: n["x"]),
    "mapping proxy": (lambda t: MappingProxyType({"x": t}), lambda n: n["x"]),
    "deque": (lambda t: deque([t], 3), lambda n: n[0]),
}


class TensorContract(Contract):
    """`move`, `to_tensor`, `to_numpy`, `describe` and `check_range`."""

    @property
    def _other_float(self) -> str:
        return "float16" if "float64" in self.harness.lacks else "float64"

    def test_is_tensor(self) -> None:
        assert self.xb.is_tensor(self.tensor([1]))
        assert not any(map(self.xb.is_tensor, ([1.0], 1.0, None, self.harness.model())))

    @pytest.mark.parametrize("kind", _NESTS)
    def test_move_keeps_types_and_leaves_the_input(self, kind: str) -> None:
        build, reach = _NESTS[kind]
        tensor = self.tensor([1.5, 2])
        nest = build(tensor)
        for dtype, expected in ((None, "float32"), (self._other_float,) * 2):
            moved = self.xb.move(nest, dtype=dtype)
            assert type(moved) is type(nest)
            assert moved is not nest
            assert (self.dtype(reach(moved)), self.values(reach(moved))) == (expected, [1.5, 2])
            assert self.xb.describe(reach(moved)).device == self.xb.device
        assert reach(nest) is tensor
        assert self.dtype(tensor) == "float32"

    def test_move_casts_only_floats(self) -> None:
        whole = "int32" if "int64" in self.harness.lacks else "int64"
        names = [whole, "uint8", "bool", "complex64", "float16", self._other_float]
        moved = self.xb.move([self.tensor([1], name) for name in names], dtype="float32")
        assert [self.dtype(tensor) for tensor in moved] == [*names[:4], "float32", "float32"]
        with refused(ValueError, "dtype must be one of"):
            self.xb.move(moved, dtype="int64")

    @pytest.mark.parametrize("wrap", [list, Record])
    def test_a_repeated_tensor_is_moved_once(self, wrap: Any) -> None:
        tensor, other = self.tensor([1]), object()
        moved = self.xb.move(
            {"a": tensor, "b": [tensor], "c": other, "d": wrap([])}, dtype=self._other_float
        )
        assert moved["a"] is moved["b"][0]
        assert moved["c"] is other

    def test_move_keeps_autograd(self) -> None:
        leaf = offered(self.harness.leaf(np.ones(2, np.float32)), "autograd")
        (self.xb.move({"x": leaf}, dtype=self._other_float)["x"] * 3).sum().backward()
        assert self.values(leaf.grad) == [3, 3]

    def test_an_object_moves_a_copy_of_itself(self) -> None:
        original = _SelfMover(self.tensor([1]))
        (moved,) = self.xb.move([original], "cpu", dtype=self._other_float)
        assert (original.told, list(original.data)) == (None, ["x"])
        assert moved.data["moved"]
        assert self.dtype(moved.data["x"]) == self._other_float
        assert self.xb.describe(self.xb.move(self.tensor([1]), moved.told)).device == "cpu"

    def test_virtual_devices_receive_tensors(self) -> None:
        for device in offered(runtime_of(self.xb).hooks.xb_virtual_devices(), "virtual device"):
            moved = self.xb.move(Record([self.tensor([1])]), device)
            assert self.xb.describe(moved).x[0].device == device

    def test_a_model_moves_in_place(self) -> None:
        layer = offered(self.harness.linear(np.ones((1, 2), "f"), np.ones(1, "f")), "layers")
        assert self.xb.move(layer, dtype=self._other_float) is layer
        output = layer(self.xb.move(self.tensor([[1, 1]], self._other_float)))
        assert self.dtype(output) == self._other_float

    def test_cycles_and_depth_are_errors_with_a_path(self) -> None:
        loop: dict[str, Any] = {"a": [0, self.tensor([1])]}
        loop["a"].append(loop)
        with refused(ValueError, r"batch\['a'\]\[2\] is a container that holds itself"):
            self.xb.move(loop)
        deep = self.tensor([1])
        for _ in range(100):
            deep = [deep]
        assert self.xb.move(deep) is not deep
        with refused(ValueError, r"batch\[0\]\[0\].* deeper than 100"):
            self.xb.move([deep])

    @pytest.mark.parametrize("name", sorted(SHARED_DTYPES))
    @pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (300, 300)])
    def test_arrays_round_trip(self, name: str, shape: tuple[int, ...]) -> None:
        self.needs(name)
        array = (np.arange(1, math.prod(shape) + 1) % 7).astype("f").astype(dtype_named(name))
        array = array.reshape(shape)
        tensor = self.xb.to_tensor(array)
        assert self.xb.describe(tensor) == (shape, name, self.xb.device)
        back = self.xb.to_numpy(tensor)
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())

    def test_bfloat16_has_its_values(self) -> None:
        narrow = self.xb.move(self.tensor([1, -2.5]), dtype="bfloat16")
        assert self.xb.to_numpy(narrow).astype("float32").tolist() == [1, -2.5]
        tensor = self.xb.to_tensor(np.array([1, -2.5], dtype_named("bfloat16")))
        assert self.values(self.xb.move(tensor, dtype="float32")) == [1, -2.5]

    def test_to_tensor_dtype_rules(self) -> None:
        self.needs("int64", "float64")
        given = [1.5, 2, True, np.float64(3), np.array([65535], "u2"), np.array([2**32 - 1], "u4")]
        found = [(self.dtype(t), self.values(t)) for t in self.xb.to_tensor(tuple(given))]
        assert found == [
            ("float32", 1.5),
            ("int64", 2),
            ("bool", True),
            ("float64", 3),
            ("int32", [65535]),
            ("int64", [2**32 - 1]),
        ]
        nest = self.xb.to_tensor(
            {"rows": [[1, 2], [3, 4.5]], "text": np.array(["a"]), "none": None}
        )
        assert self.values(nest["rows"]) == [[1, 2], [3, 4.5]]
        assert (nest["text"].tolist(), nest["none"]) == (["a"], None)
        with refused(TypeError, r"batch\['id'\] has dtype uint64"):
            self.xb.to_tensor({"id": np.array([1], "u8")})
        with refused(ValueError, "int64"):
            self.xb.to_tensor(2**70)

    def test_to_tensor_takes_any_layout(self) -> None:
        base = np.arange(6, dtype="float32").reshape(2, 3)
        for array in (base[::-1], base.T, base.astype(">f4"), np.broadcast_to(base[0], (2, 3))):
            assert self.values(self.xb.to_tensor(array)) == array.tolist()

    @pytest.mark.parametrize("size", [2, 100_000])
    def test_conversions_share_no_memory(self, size: int) -> None:
        array = np.ones(size, "float32")
        tensor = self.xb.to_tensor(array)
        array[0] = 5
        self.xb.to_numpy(tensor)[1] = 5
        assert self.values(tensor)[:2] == [1, 1]

    def test_to_numpy_leaves_the_graph(self) -> None:
        leaf = offered(self.harness.leaf(np.ones(2, np.float32)), "autograd")
        assert self.xb.to_numpy(Pair(leaf * 2, "tag")).x.tolist() == [2, 2]

    def test_dlpack_round_trip(self) -> None:
        hooks = runtime_of(self.xb).hooks
        exported = offered(hooks.xb_export_dlpack(tensors=[self.tensor([1, 2])]), "DLPack export")
        assert np.from_dlpack(exported[0]).tolist() == [1, 2]
        array = np.array([3, 4], "float32")
        (imported,) = offered(hooks.xb_import_dlpack(tensors=[array]), "DLPack import")
        array[0] = 5
        assert self.values(imported) == [5, 4]

    def test_describe(self) -> None:
        found = self.xb.describe({"x": [self.tensor([[1, 2]], "int32")], "y": "tag"})
        assert found == {"x": [((1, 2), "int32", "cpu")], "y": "tag"}

    def test_check_range(self, recwarn: pytest.WarningsRecorder) -> None:
        assert self.xb.check_range(self.tensor([0, 1]), 0, 1, "mask")
        assert self.xb.check_range(self.tensor([]), 0, 1, "mask")
        assert not recwarn
        for values, words in (([0, 2], "to 2.0"), ([0, math.nan], "1 NaN")):
            with pytest.warns(RuntimeWarning, match=f"mask .* {words}"):
                assert not self.xb.check_range(self.tensor(values), 0, 1, "mask")
