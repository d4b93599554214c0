"""A backend whose tensors are numpy arrays. This module stays light: it is always imported."""

from xbackend import Descriptor

DESCRIPTOR = Descriptor(
    framework="numpy",
    hooks=["xbackend_numpy.core"],
    priority=-10,
    install_hint="pip install numpy",
    harness="xbackend_numpy.harness:NumpyHarness",
    ubiquitous=True,
)
