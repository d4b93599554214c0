"""Traces are stored and compared with no framework."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import xbackend
from xbackend import Trace

FIXTURES = Path(__file__).parents[1] / "fixtures"


def made(**layers):
    return Trace({name: {"0": np.asarray(value)} for name, value in layers.items()}, "test")


def test_version_1_opens():
    recorded = Trace.load(FIXTURES / "trace" / "v1.safetensors")
    assert (list(recorded), recorded.backend) == (["0", "1", "(model)"], "torch")
    assert recorded["0"]["0"].tolist() == [[3.0, -1.0]]
    assert recorded["(model)"]["0"].tolist() == [[3.0, 0.0]]


def test_a_file_keeps_the_order_and_the_dtypes(tmp_path):
    recorded = made(z=np.ones(2, ml_dtypes.bfloat16), a=np.arange(6).reshape(2, 3).T, m=2.0)
    recorded.save(tmp_path / "t")
    loaded = Trace.load(str(tmp_path / "t"))
    assert [(name, loaded[name]["0"].dtype.name) for name in loaded] == [
        ("z", "bfloat16"),
        ("a", "int64"),
        ("m", "float64"),
    ]
    assert xbackend.compare(tmp_path / "t", recorded).errors == {"z": 0, "a": 0, "m": 0}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "not a trace"),
        ({"xbackend.trace": "2"}, "Upgrade"),
        ({"xbackend.trace": "1", "outputs": '[["a", "0"], ["b", "0"]]'}, "corrupt"),
    ],
)
def test_other_files_are_refused(metadata, message, tmp_path):
    safetensors.numpy.save_file({"0": np.ones(1)}, tmp_path / "t", metadata | {"a": "b"})
    with pytest.raises(ValueError, match=message):
        Trace.load(tmp_path / "t")


def test_the_first_layer_to_differ_is_named_with_its_error(capsys):
    result = xbackend.compare(made(z=1.0, b=2.0, a=3.0, x=0.0), made(a=9.0, b=2.5, z=1.00001))
    assert (result.ok, bool(result), result.first_mismatch) == (False, False, "b")
    printed = capsys.readouterr().out
    assert printed == f"{result}\n"
    assert "First mismatch: b: it is off by up to 0.5" in printed
    assert "not compared: x" in printed
    assert xbackend.compare(made(b=2.0), made(b=2.5), atol=0.6, quiet=True).ok
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("a", "b", "ok"),
    [
        ([1.0, -np.inf], [1.0, -np.inf], True),
        ([], [], True),
        ([1.0], [np.inf], False),
        ([np.nan], [np.nan], False),
        ([1.0, 1.0], [[1.0, 1.0]], False),
        ([100000], [100001], False),
        ([100.001, -99.999, 0.001], [100.0, -100.0, 0.0], True),
        ([-1e9, -1e9, 0.001], [-1e9, -1e9, 0.0], False),
    ],
)
def test_what_counts_as_agreement(a, b, ok):
    assert xbackend.compare(made(layer=a), made(layer=b)).ok is ok


def test_no_layer_in_common_is_an_error():
    root = {"(model)": 1.0}
    for a, b in (made(), made()), (made(fc=1.0, **root), made(linear=1.0, **root)):
        with pytest.raises(ValueError, match="no layer in common"):
            xbackend.compare(a, b)
    assert xbackend.compare(made(**root), made(**root)).ok
