"""What only one framework has: its sharding, its compilers, its fused and cached paths."""

import sys

import numpy as np
import paddle
import pytest
import torch

import xbackend
from xbackend._backend import runtime_of
from xbackend.testing._local_jobs import run_together


def test_a_paddle_rnn_off_the_cpu_keeps_its_flat_weights(monkeypatch):
    monkeypatch.setattr(
        runtime_of(xbackend.get("paddle")).hooks, "xb_tensor_address", lambda **_: None
    )
    original, ported = torch.nn.GRU(3, 4), paddle.nn.GRU(3, 4)
    addresses = [parameter.data_ptr() for parameter in ported.parameters()]
    xbackend.load_weights(ported, original)
    assert [parameter.data_ptr() for parameter in ported.parameters()] == addresses
    assert ported.weight_hh_l0.tolist() == original.weight_hh_l0.tolist()


def test_loading_under_a_pending_backward_pass_is_noticed():
    model = torch.nn.Linear(2, 2)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    xbackend.load_weights(model, torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_static_paddle_model_is_traced_eagerly():
    model = paddle.jit.to_static(paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.ReLU()))
    assert list(xbackend.trace(model, np.ones((1, 2), "float32"))) == ["0", "1", "(model)"]
    assert paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static


def test_torchs_fused_encoder_is_traced_layer_by_layer():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model, mask = torch.nn.TransformerEncoder(layer, 1), np.array([[False, False, True]])
    recorded = xbackend.trace(model, np.ones((1, 3, 4), "float32"), src_key_padding_mask=mask)
    assert recorded["layers.0.linear1"]["0"].shape == (1, 3, 4)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_trace_leaves_no_hook_and_keeps_each_layers_mode():
    for nn, hooks in (torch.nn, "_forward_hooks"), (paddle.nn, "_forward_post_hooks"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        model[0].eval()
        with pytest.raises((RuntimeError, ValueError)):
            xbackend.trace(model, np.ones((1, 3), "float32"))
        layers = (model, model[0], model[1])
        assert [layer.training for layer in layers] == [True, False, True]
        assert not any(getattr(layer, hooks) for layer in layers)


def test_a_layer_that_works_in_place_changes_neither_the_input_nor_the_trace():
    relu = torch.nn.ReLU(inplace=True)
    batch = -torch.ones(2)
    recorded = xbackend.trace(torch.nn.Sequential(torch.nn.Identity(), relu), batch)
    assert batch.tolist() == recorded["0"]["0"].tolist() == [-1, -1]


PLUGIN = """
import xbackend
from xbackend.hookspecs.state import WeightRule

@xbackend.hookimpl
def xb_weight_rules(layer):
    if type(layer).__name__ == "Gated":
        return [WeightRule("gates", ["update", "reset"], transpose=True)]
"""
USER = """
import paddle, torch, xbackend

ours, theirs = type("Gated", (torch.nn.Module,), {})(), type("Gated", (paddle.nn.Layer,), {})()
ours.gates = torch.nn.Parameter(torch.arange(8.0).reshape(4, 2))
theirs.update, theirs.reset = theirs.create_parameter([2, 2]), theirs.create_parameter([2, 2])
xbackend.load_weights(theirs, ours)
assert theirs.reset.tolist() == [[4, 6], [5, 7]]
xbackend.save_weights(ours, "w.pdparams")
assert paddle.load("w.pdparams")["update"].tolist() == [[0, 2], [1, 3]]
"""


def test_an_installed_plugin_adds_one_rule_for_both_frameworks(tmp_path):
    info = tmp_path / "gated-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gated\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[xbackend.plugins]\ngated = gated\n")
    (tmp_path / "gated.py").write_text(PLUGIN)
    (done,) = run_together([sys.executable, "-c", USER], [{}], 120, tmp_path)
    assert done.code == 0, done.output


def test_a_wrong_port_is_traced_to_its_layer():
    nn = torch.nn
    original = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps=0.1), nn.Linear(4, 2))
    nn = paddle.nn
    ported = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    xbackend.load_weights(ported, original)
    batch = torch.arange(8.0).reshape(2, 4)
    result = xbackend.compare(xbackend.trace(original, batch), xbackend.trace(ported, batch))
    assert result.first_mismatch == "1"
