"""Every kind of layer crosses bit for bit, by every route, and computes the same on both sides."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import pytest
import safetensors.torch
import torch
from paddle import nn as pnn
from torch import nn as tnn

import xbackend


class Case(NamedTuple):
    torch: Callable
    paddle: Callable
    inputs: list  # the shapes of float inputs, or arrays


def alike(torch_name, paddle_name, arguments, *inputs):
    return Case(
        lambda: getattr(tnn, torch_name)(*arguments),
        lambda: getattr(pnn, paddle_name)(*arguments),
        list(inputs),
    )


def rnn(torch_name, paddle_name, width, *, layers=1, two_way=False, bias=True, **extra):
    no_bias = {} if bias else {"bias_ih_attr": False, "bias_hh_attr": False}
    direction = "bidirect" if two_way else "forward"

    def in_paddle():
        layer = getattr(pnn, paddle_name)(width, 4, layers, direction, **no_bias, **extra)
        layer.could_use_cudnn &= bias  # Without biases, Paddle's fused kernel crashes the process.
        return layer

    return Case(
        lambda: getattr(tnn, torch_name)(
            width, 4, layers, bias=bias, batch_first=True, bidirectional=two_way, **extra
        ),
        in_paddle,
        [(2, 5, width)],
    )


def attention(paddle_layer, *, bias=True, **widths):
    return Case(
        lambda: tnn.MultiheadAttention(4, 2, bias=bias, batch_first=True, **widths),
        paddle_layer,
        [(2, 3, 4), (2, 5, widths.get("kdim", 4)), (2, 5, widths.get("vdim", 4))],
    )


def own_model(nn, base, linear):
    """A subclass of Linear, a bare square parameter, a buffer, and a tied and a reused layer."""

    class Scaled(linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Model(base):
        def __init__(self):
            super().__init__()
            self.first, self.tied = Scaled(4, 4), linear(4, 4)
            self.tied.weight = self.first.weight
            self.again = self.tied
            if nn is tnn:
                self.bare = nn.Parameter(torch.ones(4, 4))
                self.register_buffer("shift", torch.ones(4, 4))
                self.register_buffer("cache", torch.ones(3), persistent=False)
            else:
                self.bare = self.create_parameter([4, 4])
                self.register_buffer("shift", paddle.ones([4, 4]))

        def forward(self, x):
            return self.again(self.tied(self.first(x))) @ self.bare + self.shift

    return Model()


CASES = {
    "Linear square": alike("Linear", "Linear", (4, 4), (2, 4)),
    "Linear": alike("Linear", "Linear", (4, 3), (2, 4)),
    "Embedding": alike("Embedding", "Embedding", (4, 4), np.array([[0, 3, 1]])),
    "GroupNorm": alike("GroupNorm", "GroupNorm", (2, 4), (2, 4, 3, 3)),
    "LayerNorm": alike("LayerNorm", "LayerNorm", (4,), (2, 4)),
    "LayerNorm of two axes": alike("LayerNorm", "LayerNorm", ([2, 3],), (4, 2, 3)),
    "PReLU": alike("PReLU", "PReLU", (3,), (2, 3, 4)),
    "Bilinear": alike("Bilinear", "Bilinear", (2, 3, 4), (5, 2), (5, 3)),
    "Bilinear square": alike("Bilinear", "Bilinear", (3, 3, 3), (5, 3), (5, 3)),
    "old BatchNorm": alike("BatchNorm2d", "BatchNorm", (3,), (2, 3, 4, 4)),
    "RNN": rnn("RNN", "SimpleRNN", 4, layers=2),
    "GRU": rnn("GRU", "GRU", 3, layers=2, two_way=True),
    "LSTM": rnn("LSTM", "LSTM", 3),
    "LSTM stacked both ways": rnn("LSTM", "LSTM", 4, layers=2, two_way=True),
    "LSTM without bias": rnn("LSTM", "LSTM", 4, bias=False),
    "LSTM with projection": rnn("LSTM", "LSTM", 3, layers=2, proj_size=2),
    "RNNCell": alike("RNNCell", "SimpleRNNCell", (4, 4), (2, 4)),
    "GRUCell": alike("GRUCell", "GRUCell", (3, 4), (2, 3)),
    "LSTMCell": alike("LSTMCell", "LSTMCell", (3, 4), (2, 3)),
    "cell without bias": Case(
        lambda: tnn.GRUCell(3, 4, bias=False),
        lambda: pnn.GRUCell(3, 4, bias_ih_attr=False, bias_hh_attr=False),
        [(2, 3)],
    ),
    "attention": attention(lambda: pnn.MultiHeadAttention(4, 2)),
    "attention without bias": attention(
        lambda: pnn.MultiHeadAttention(4, 2, bias_attr=False), bias=False
    ),
    "separate attention": attention(
        lambda: pnn.MultiHeadAttention(4, 2, kdim=3, vdim=5), kdim=3, vdim=5
    ),
    "Transformer": Case(
        lambda: tnn.Transformer(4, 2, 2, 2, 4, batch_first=True, norm_first=True),
        lambda: pnn.Transformer(4, 2, 2, 2, 4, normalize_before=True),
        [(2, 5, 4), (2, 3, 4)],
    ),
    "encoder layer": Case(
        lambda: tnn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
        lambda: pnn.TransformerEncoderLayer(4, 2, 6),
        [(2, 5, 4)],
    ),
    "decoder layer": Case(
        lambda: tnn.TransformerDecoderLayer(4, 2, 6, batch_first=True),
        lambda: pnn.TransformerDecoderLayer(4, 2, 6),
        [(2, 3, 4), (2, 5, 4)],
    ),
    "own model": Case(
        lambda: own_model(tnn, tnn.Module, tnn.Linear),
        lambda: own_model(pnn, pnn.Layer, pnn.Linear),
        [(4, 4)],
    ),
}
for axes in (1, 2, 3):
    image = (2, 3, *[4] * axes)
    for channels in (3, 2):
        CASES[f"Conv{axes}d to {channels}"] = alike(
            f"Conv{axes}d", f"Conv{axes}D", (3, channels, 3), image
        )
        CASES[f"ConvTranspose{axes}d to {channels}"] = alike(
            f"ConvTranspose{axes}d", f"Conv{axes}DTranspose", (3, channels, 3), image
        )
    CASES[f"BatchNorm{axes}d"] = alike(f"BatchNorm{axes}d", f"BatchNorm{axes}D", (3,), image)
    CASES[f"InstanceNorm{axes}d"] = Case(
        lambda axes=axes: getattr(tnn, f"InstanceNorm{axes}d")(3, affine=True),
        lambda axes=axes: getattr(pnn, f"InstanceNorm{axes}D")(3),
        [image],
    )

# Paddle's imitations of torch's layers have torch's layout, so only the portable routes apply.
IMITATIONS = {
    "compat Linear": Case(
        lambda: tnn.Linear(4, 4), lambda: paddle.compat.nn.Linear(4, 4), [(2, 4)]
    ),
    "compat attention": attention(
        lambda: paddle.compat.nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    "compat separate attention": attention(
        lambda: paddle.compat.nn.MultiheadAttention(4, 2, kdim=3, vdim=5, batch_first=True),
        kdim=3,
        vdim=5,
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            low = 0.5 if name.endswith("running_var") else -0.5
            tensor.uniform_(low, low + 1, generator=generator)
    return model


def assert_same_output(case, torch_model, paddle_model):
    rng = np.random.default_rng(1)
    inputs = [
        given if isinstance(given, np.ndarray) else rng.standard_normal(given, "float32")
        for given in case.inputs
    ]
    torch_model.eval()
    paddle_model.eval()
    outputs = (
        torch_model(*map(torch.from_numpy, inputs)),
        paddle_model(*map(paddle.to_tensor, inputs)),
    )
    ours, theirs = (out[0] if isinstance(out, tuple | list) else out for out in outputs)
    np.testing.assert_allclose(theirs.numpy(), ours.detach().numpy(), rtol=0, atol=1e-5)


def assert_same_bits(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert list(found) == list(expected)
    for name in expected:
        assert found[name].numpy().tobytes() == expected[name].numpy().tobytes(), name


@pytest.mark.parametrize("name", [*CASES, *IMITATIONS])
def test_round_trip_through_live_models_and_portable_files(name, tmp_path):
    case = (CASES | IMITATIONS)[name]
    original, ported, back = randomised(case.torch()), case.paddle(), case.torch()
    assert xbackend.load_weights(ported, original).ok
    assert_same_output(case, original, ported)
    xbackend.load_weights(back, ported)
    assert_same_bits(back, original)

    xbackend.save_weights(ported, tmp_path / "w.safetensors")
    stored, plain = safetensors.torch.load_file(tmp_path / "w.safetensors"), case.torch()
    assert set(stored) == set(original.state_dict())
    plain.load_state_dict(stored)
    assert_same_bits(plain, original)

    torch.save(original.state_dict(), tmp_path / "w.pt")
    from_torch_file = case.paddle()
    xbackend.load_weights(from_torch_file, tmp_path / "w.pt")
    assert_same_bits(from_torch_file, ported)


@pytest.mark.parametrize("name", CASES)
def test_round_trip_through_paddles_own_files(name, tmp_path):
    case = CASES[name]
    original, ported, back = randomised(case.torch()), case.paddle(), case.torch()
    ours, theirs = str(tmp_path / "ours.pdparams"), str(tmp_path / "theirs.pdparams")
    xbackend.save_weights(original, ours)
    assert ported.set_state_dict(paddle.load(ours)) == ([], [])
    assert_same_output(case, original, ported)

    paddle.save(ported.state_dict(), theirs)
    xbackend.load_weights(back, theirs)
    assert_same_bits(back, original)

    from_ours, from_theirs = case.paddle(), case.paddle()
    xbackend.save_weights(ported, ours)
    assert from_ours.set_state_dict(paddle.load(ours)) == ([], [])
    xbackend.load_weights(from_theirs, theirs)
    assert_same_bits(from_ours, ported)
    assert_same_bits(from_theirs, ported)


@pytest.mark.parametrize("name", ["Transformer", "LSTM stacked both ways", "own model"])
def test_the_traces_of_a_ported_model_agree(name):
    case = CASES[name]
    original, ported = randomised(case.torch()), case.paddle()
    xbackend.load_weights(ported, original)
    inputs = [np.random.default_rng(1).standard_normal(shape, "float32") for shape in case.inputs]
    result = xbackend.compare(xbackend.trace(original, *inputs), xbackend.trace(ported, *inputs))
    assert result.ok
    assert (name == "Transformer") == ("decoder.layers.1.multihead_attn" in result.errors)
