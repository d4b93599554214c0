"""The contract suite on a simulated accelerator; on Paddle's, also with several ranks."""

import xbackend
from programs import selected_backend
from xbackend.testing import contract_suite

if selected_backend() == "paddle":
    from xbackend_paddle.harness import PaddleHarness as Harness
else:
    from simulated_torch import SimulatedHarness as Harness

globals().update(contract_suite(Harness()))


def test_the_suite_runs_on_the_device():
    assert xbackend.get().device == "simdev:0"
