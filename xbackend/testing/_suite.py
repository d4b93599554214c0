"""Assembling the contract suite for one harness."""

from __future__ import annotations

import importlib
import importlib.util

from xbackend._backend.selection import get
from xbackend._plugins.manager import GROUPS
from xbackend.testing._harness import Harness


def contract_suite(harness: Harness) -> dict[str, type]:
    """Return a pytest class for each hook group that the harness's backend implements. Local.

    In a test module, write `globals().update(contract_suite(MyHarness()))`. It needs pytest, and
    raises if the backend does not load.

    Example:
        >>> from xbackend_torch.harness import TorchHarness
        >>> "TestCore" in xbackend.testing.contract_suite(TorchHarness())
        True
    """
    import pytest

    xb = get(harness.backend)
    pytest.register_assert_rewrite(f"{__package__}._contract")
    classes = {}
    for group in GROUPS:
        home = f"{__package__}._contract.{group}"
        if group in xb.capabilities and importlib.util.find_spec(home):
            module = importlib.import_module(home)
            contract, name = getattr(module, f"{group.title()}Contract"), f"Test{group.title()}"
            classes[name] = type(name, (contract,), {"harness": harness, "xb": xb})
    return classes
