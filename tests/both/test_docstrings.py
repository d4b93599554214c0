"""Every public call has an example in its docstring, and the examples run."""

import doctest
import inspect
import runpy

import numpy as np
import pytest
import torch

import xbackend
from programs import ROOT

REFERENCE = runpy.run_path(ROOT / "docs" / "reference.py")
NAMES = " ".join([*REFERENCE["API_SECTIONS"].values(), "testing.contract_suite"])
PUBLIC = {name: thing for _, name, thing in REFERENCE["api_entries"](NAMES)}
EXAMPLES = {name: text for name in PUBLIC if ">>>" in (text := inspect.getdoc(PUBLIC[name]) or "")}


def test_every_call_has_an_example():
    def has_one(name):
        """The example of a class counts for the methods that it calls."""
        owner, _, method = name.rpartition(".")
        return name in EXAMPLES or f".{method}(" in EXAMPLES.get(owner, "")

    calls = [name for name, thing in PUBLIC.items() if inspect.isfunction(thing)]
    assert [name for name in calls if not has_one(name)] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XBACKEND", "torch")
    xb = xbackend.get("torch")
    xb.setup(seed=0)
    names = {"np": np, "xbackend": xbackend, "xb": xb, "torch": torch, "__name__": "__main__"}
    names["model"] = torch.nn.Linear(2, 2)
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0
