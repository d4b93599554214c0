"""The JAX example backend, installed as a package of its own."""

import re

import numpy as np
import pytest
from flax import nnx

import xbackend
from programs import python, run

TORCH_CNN = """
    import numpy as np, torch, xbackend
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            layers = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.Conv2d(3, 4, (3, 2))
            self.body = nn.Sequential(*layers)
            self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(self.norm(self.body(x).relu().mean((2, 3))))

    torch.manual_seed(0)
    model, x = Net(), torch.randn(2, 3, 8, 8)
    for tensor in model.state_dict().values():
        tensor.is_floating_point() and tensor.add_(torch.rand_like(tensor) / 4)
    torch.save(model.state_dict(), "cnn.pt")
    np.savez("answers.npz", x=x, y=model.eval()(x).detach())
"""


class Net(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Sequential(
            nnx.Conv(3, 3, (3, 3), padding="VALID", rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
            nnx.Conv(3, 4, (3, 2), padding="VALID", rngs=rngs),
        )
        self.norm, self.head = (
            nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs),
            nnx.Linear(4, 4, rngs=rngs),
        )

    def __call__(self, x):
        return self.head(self.norm(nnx.relu(self.body(x)).mean((1, 2))))


def test_it_passes_the_contract():
    done = run("-m", "xbackend", "check", XBACKEND="jax")
    assert done.code == 0, done.output
    passed, skipped = map(int, re.search(r"(\d+) passed, (\d+) skipped", done.output).groups())
    assert passed > skipped


def test_models_and_arrays_are_both_recognised():
    xb = xbackend.get("jax")
    assert xb.capabilities == {"core", "state"}
    assert xbackend.get(like=Net(nnx.Rngs(0))) is xbackend.get(like=xb.to_tensor([1])) is xb
    with pytest.raises(xbackend.XBackendError, match="does not fit in 32 bits"):
        xb.to_tensor(2**40)


def test_a_torch_cnn_gives_the_same_outputs_and_its_weights_come_back(tmp_path):
    python(TORCH_CNN, cwd=tmp_path)
    model, answers = Net(nnx.Rngs(0)), np.load(tmp_path / "answers.npz")
    assert xbackend.load_weights(model, tmp_path / "cnn.pt").ok
    model.eval()
    np.testing.assert_allclose(model(answers["x"].transpose(0, 2, 3, 1)), answers["y"], atol=1e-5)

    xbackend.save_weights(model, tmp_path / "back.safetensors")
    original, back = (xbackend.read_weights(tmp_path / n) for n in ("cnn.pt", "back.safetensors"))
    assert {*original} - {*back} <= {"body.1.num_batches_tracked"}
    for name in {*back} - {"body.1.num_batches_tracked"}:
        np.testing.assert_array_equal(back[name], original[name])
