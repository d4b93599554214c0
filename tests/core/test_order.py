"""The order and the derived seeds are stored formats: these values may never change."""

import hashlib
from collections import Counter

import numpy as np
import pytest

import xbackend
from xbackend._base.seeds import digest, generator_seeds
from xbackend._data.fingerprints import extend
from xbackend._data.order import permutation


def test_golden_values():
    assert xbackend.derive_seed(0) == 3566342138
    assert xbackend.derive_seed("é", b"\0", -(2**70)) == 1795967304
    assert generator_seeds(digest("samples", 1, 2), 3) == (1883634364, 2448629427, 3051047220)
    assert permutation(10, 0, 0).tolist() == [5, 0, 7, 2, 1, 3, 6, 8, 4, 9]
    assert permutation(100_000, 7, 3)[-4:].tolist() == [86906, 46061, 22733, 60063]


def test_a_streams_fingerprint_is_a_stored_format():
    item = {"x": np.arange(999, dtype="<i4"), "y": [1, 2.5, True] * 20, "z": ("é" * 3000, b"\0")}
    assert extend(None, 0, item) == 3718071239
    for url in ("/here/0.tar", "https://example.org/there/0.tar?token=1"):
        assert extend(None, 7, {"__key__": "a", "__url__": url, "jpg": url}) == 240792751


def test_the_order_follows_its_description():
    key = int.from_bytes(
        hashlib.blake2b(b"s5:orderi1:7i1:3", digest_size=16).digest()[:8], "little"
    )

    def splitmix(index):
        z = (key + index * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return (z ^ z >> 31) >> 10

    assert permutation(1000, 7, 3).tolist() == sorted(range(1000), key=splitmix)


def test_small_orders_are_unbiased():
    counts = Counter(tuple(permutation(3, 0, epoch)) for epoch in range(3000))
    assert len(counts) == 6
    assert 420 < min(counts.values()) <= max(counts.values()) < 580
    assert [len(permutation(length, 0, 0)) for length in (0, 1)] == [0, 1]


def test_parts_do_not_run_together():
    parts = [(1, 2), (2, 1), (3,), (12,), ("12",), (b"12",), ("1", "2"), (), ("",)]
    assert len({xbackend.derive_seed(*each) for each in parts}) == len(parts)
    assert xbackend.derive_seed(np.int64(3)) == xbackend.derive_seed(3)
    with pytest.raises(TypeError, match="ints, str and bytes"):
        xbackend.derive_seed(1.5)
