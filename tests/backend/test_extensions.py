"""What an extension's hooks do beside the backend's, and what `api_version` asks of a backend."""

import pytest

from programs import install, python, run, selected_backend, write

NAME = selected_backend()
HARNESS = f"from xbackend_{NAME}.harness import {NAME.title()}Harness as Harness"
STEP = f"""
    import numpy as np, xbackend
    {HARNESS}
    xb = xbackend.get()
    layer = Harness().linear(np.zeros((1, 1), "f"), np.zeros(1, "f"))
    optimizer = xb.train.optimizer(layer, "sgd", lr=1)
    layer(xb.to_tensor([[1.0]])).sum().backward()
    xb.train.step(optimizer)
    print("steps:", round(-float(layer.bias.sum())))
"""


@pytest.mark.parametrize(
    ("body", "steps"),
    [("optimizer.step()", 1), ("print('watching')", 1), ("return True", 0)],
    ids=["one that steps", "one that only watches", "one that takes over"],
)
def test_an_extensions_step(tmp_path, body, steps):
    source = f"import xbackend\n@xbackend.hookimpl\ndef xb_step(optimizer):\n    {body}\n"
    write(tmp_path / "extension.py", source)
    install(tmp_path, "xbackend.plugins", "extension", "extension")
    assert f"steps: {steps}" in python(STEP, cwd=tmp_path)


def test_a_version_1_backend_is_spared_the_later_tests(tmp_path):
    suite = f"""
        import dataclasses, os
        import xbackend_{NAME} as backend
        version = int(os.environ["DECLARED"])
        backend.DESCRIPTOR = dataclasses.replace(backend.DESCRIPTOR, api_version=version)

        import xbackend
        from xbackend.testing._contract.base import Contract, needs_api

        class TestIt(Contract):
            xb = xbackend.get()

            def test_old(self):
                assert self.xb.name == {NAME!r}

            @needs_api(2)
            def test_new(self):
                raise AssertionError
    """
    write(tmp_path / "test_it.py", suite)
    for version, summary in ((1, "1 passed, 1 skipped"), (2, "1 failed, 1 passed")):
        assert summary in run("-m", "pytest", "-q", cwd=tmp_path, DECLARED=version).output


def test_every_call_that_takes_a_model_takes_an_extensions_wrapper(tmp_path):
    extension = """
        import xbackend

        class Averaged:
            def __init__(self, model):
                self.average = model

        @xbackend.hookimpl
        def xb_unwrap(model):
            return model.average if isinstance(model, Averaged) else None
    """
    write(tmp_path / "extension.py", extension)
    install(tmp_path, "xbackend.plugins", "extension", "extension")
    source = f"""
        import numpy as np, xbackend
        from extension import Averaged
        {HARNESS}
        xb = xbackend.get()

        def averaged(value):
            return Averaged(Harness().linear(np.full((1, 1), value, "f"), np.zeros(1, "f")))

        def weight(wrapper):
            return xb.to_numpy(wrapper.average.weight)

        first = averaged(1)
        assert xbackend.get(like=first) is xb
        assert xb.train.wrap(first) is first
        objects = {{"model": first, "optimizer": xb.train.optimizer(first, "sgd", lr=1)}}
        with xb.train.frozen(first), xb.train.no_sync(first):
            assert not Harness().tracks_gradient(first.average.weight)
        assert xbackend.trace(first, np.ones((1, 1), "f"))["(model)"]["0"] == 1

        xbackend.Checkpoints(xb, "checkpoints").save(1, objects)
        xbackend.save_weights(first, "weights.safetensors")
        restored, loaded, copied = averaged(2), averaged(3), averaged(4)
        xbackend.Checkpoints(xb, "checkpoints").restore({{"model": restored}})
        xbackend.load_weights(loaded, "weights.safetensors")
        xbackend.load_weights(copied, first)
        assert weight(restored) == weight(loaded) == weight(copied) == 1

        assert xb.move([first], dtype="float64")[0] is first
        print(weight(first).dtype)
    """
    assert "float64" in python(source, cwd=tmp_path)
