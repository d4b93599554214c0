import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def on_paddle():
    """Call a function of `translation_twins` in the one Paddle process that all tests share."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result(300)


@pytest.fixture
def no_paddle(monkeypatch):
    """Make `translate` act as if Paddle were not installed, which leaves the check to the load."""
    monkeypatch.setattr("xbackend._translate.translator.is_installed", lambda descriptor: False)
