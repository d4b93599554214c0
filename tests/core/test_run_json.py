import dataclasses
import datetime
import decimal
import enum
import json
import math
import uuid
from collections import Counter, deque
from pathlib import PurePosixPath

import ml_dtypes
import numpy as np
import pytest

from xbackend import XBackendError, to_json


class Colour(str, enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([math.nan, math.inf, -math.inf, True, 2**70], [None, None, None, True, 2**70]),
        ({"a": math.nan, "b": (1, {"c": math.inf})}, {"a": None, "b": [1, {"c": None}]}),
        (np.array([[1.5, np.nan]], np.float16), [[1.5, None]]),
        ([np.int8(3), np.bool_(False), np.float64("inf"), np.str_("a")], [3, False, None, "a"]),
        ([np.array(2.0), np.longdouble(0.5)], [2.0, 0.5]),
        (np.array([1.5, np.inf], ml_dtypes.bfloat16), [1.5, None]),
        (ml_dtypes.float8_e4m3fn(2), 2.0),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (np.array(["2024-01-02", "NaT"], "M8[ns]"), ["2024-01-02T00:00:00.000000000", None]),
        ([np.datetime64("2024-01-02"), np.timedelta64(1500, "ms")], ["2024-01-02", 1.5]),
        (datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc), "2024-01-02T00:00:00+00:00"),
        ([datetime.date(2024, 1, 2), datetime.timedelta(minutes=1)], ["2024-01-02", 60.0]),
        ({Colour.RED: Colour.RED, 1: 0, None: 0}, {"red": "red", "1": 0, "null": 0}),
        ([PurePosixPath("a/b"), uuid.UUID(int=0)], ["a/b", "00000000-0000-0000-0000-000000000000"]),
        ([Point(math.nan), decimal.Decimal("0.5")], [{"x": None}, 0.5]),
        ([{10, 9}, deque([1]), Counter("aa")], [[9, 10], [1], {"a": 2}]),
        ("two\nlines\u2028\ud800", "two\nlines\u2028\ud800"),
    ],
)
def test_values_become_one_line_of_strict_json(value, expected):
    text = to_json(value)
    assert repr(json.loads(text, parse_constant=pytest.fail)) == repr(expected)
    assert len(text.encode().splitlines()) == 1


@pytest.mark.parametrize("bad", [object(), b"x", 1j, np.array([1j]), print, Point, iter([])])
def test_anything_else_is_refused_with_its_path(bad):
    with pytest.raises(TypeError, match=r"value\['a'\]\[1\]") as caught:
        to_json({"a": [0, bad]})
    assert isinstance(caught.value, XBackendError)


class Config(dict):
    def __json__(self):
        return {"rate": np.float32(0.5), 10: self["inner"], 9: math.nan}


class Mirror:
    def __json__(self):
        return self


def test_an_object_may_give_its_own_form():
    inner = Config(inner=None)
    assert json.loads(to_json([Config(inner=inner)]))[0]["10"] == {
        "rate": 0.5,
        "10": None,
        "9": None,
    }
    with pytest.raises(ValueError, match="holds itself"):
        to_json(Mirror())
    with pytest.raises(TypeError, match="no JSON form"):
        to_json(Mirror)


def test_indent_and_sort_keys():
    value = {"b": Point(1), 2: [], None: 0}
    assert to_json(value, sort_keys=True) == '{"2": [], "b": {"x": 1}, "null": 0}'
    assert to_json({"b": [1]}, indent=1) == '{\n "b": [\n  1\n ]\n}'
    assert to_json([1], indent="\t") == "[\n\t1\n]"
    for options in ({"indent": -1}, {"indent": "x"}, {"indent": True}, {"sort_keys": "no"}):
        with pytest.raises(XBackendError, match=next(iter(options))):
            to_json(value, **options)


def test_colliding_keys_and_cycles_are_refused():
    with pytest.raises(ValueError, match="both '1'"):
        to_json({1: 0, "1": 0})
    cycle = {}
    cycle["self"] = [cycle]
    with pytest.raises(ValueError, match="holds itself"):
        to_json(cycle)
