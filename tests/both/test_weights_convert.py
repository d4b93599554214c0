"""`xbackend convert`, and the example that ports a ResNet."""

import runpy
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.torch
import torch

import xbackend
from xbackend._cli import convert
from xbackend._cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "port_resnet.py"
FACTORIES = """
import paddle, torch

def in_torch():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

def in_paddle():
    return paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4))

def number():
    return 3
"""


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("convert_factories.py").write_text(FACTORIES)
    state = runpy.run_path("convert_factories.py")["in_torch"]().bfloat16().state_dict()
    torch.save(state, "w.pt")
    return state


@pytest.mark.parametrize("factory", ["in_torch", "in_paddle"])
def test_a_file_goes_there_and_back_in_its_own_dtype(factory, state, capsys):
    model = ["--model", f"convert_factories:{factory}"]
    assert main(["convert", "w.pt", "w.pdparams", *model]) == 0
    ported = paddle.load("w.pdparams")
    assert set(ported) == {"0.weight", "0.bias", "1.weight", "1.bias", "1._mean", "1._variance"}
    weight = ported["0.weight"].astype("float32").numpy()
    np.testing.assert_equal(weight.T, state["0.weight"].float().numpy())
    assert main(["convert", "w.pdparams", "w.safetensors", *model]) == 0
    assert capsys.readouterr().err == ""
    back = safetensors.torch.load_file("w.safetensors")
    torch.testing.assert_close(back, dict(state), rtol=0, atol=0)


def test_options_reach_the_loader_and_large_files_show_progress(state, capsys, monkeypatch):
    monkeypatch.setattr(convert, "PROGRESS_FROM_BYTES", 1)
    torch.save({"a": {"x": torch.ones(2)}, "b": {"fc.weight": state["0.weight"]}}, "two.pt")
    options = ["--key", "b", "--rename", "^fc", "0", "--no-strict"]
    model = ["--model", "convert_factories.py:in_paddle"]
    assert main(["convert", "two.pt", "w.pdparams", *model, *options]) == 0
    assert list(xbackend.read_weights("w.pdparams")) == ["0.weight"]
    errors = capsys.readouterr().err
    assert "100%" in errors
    assert "0.bias" in errors


@pytest.mark.parametrize(
    ("target", "model", "message"),
    [
        ("out.onnx", "convert_factories:in_torch", "must end in .safetensors"),
        ("out.pdparams", "convert_factories", "MODULE:FACTORY"),
        ("out.pdparams", "no_such_module:build", "cannot import no_such_module"),
        ("out.pdparams", "convert_factories:in_troch", "Did you mean 'in_torch'"),
        ("out.pdparams", "convert_factories:number", "not a model"),
        ("out.pdparams", "torch.nn:Linear", "with no arguments"),
        ("out.pdparams", "torch.nn:PReLU", "do not fit the model"),
    ],
)
def test_mistakes_get_one_message_and_write_nothing(target, model, message, state, capsys):
    assert main(["convert", "w.pt", target, "--model", model]) != 0
    assert message in capsys.readouterr().err
    assert not Path(target).exists()


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["port_resnet.py", *map(str, arguments)])
    return runpy.run_path(str(EXAMPLE))["main"]()


def test_the_example_ports_a_resnet_one_framework_at_a_time(tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    torch.save(runpy.run_path(str(EXAMPLE))["torch_resnet18"]().state_dict(), tmp_path / "w.pt")
    for side in ("torch", "paddle"):
        options = ["--only", side, "--weights", tmp_path / "w.pt", "--out", tmp_path]
        assert run_example(monkeypatch, *options) == 0
    assert "All 76 layers agree" in capsys.readouterr().out


@pytest.mark.slow
def test_the_example_ports_the_pretrained_resnet(tmp_path, monkeypatch, capsys):
    assert run_example(monkeypatch, "--out", tmp_path) == 0
    assert "All 76 layers agree" in capsys.readouterr().out
