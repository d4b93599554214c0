"""The train group's contract for steps that go wrong, for loss scaling and for averages."""

from __future__ import annotations

import json
import warnings
from typing import Any

import numpy as np
import pytest

from xbackend.testing._contract.base import needs_api, offered, on_ranks, refused
from xbackend.testing._contract.train_reference import BIAS, LayerContract, X, reference

_PLAIN: dict[str, Any] = {"weight_decay": 0}


class PrecisionContract(LayerContract):
    """Clipping at the extremes, skipped steps, the scaler and the average."""

    @needs_api(2)
    @pytest.mark.parametrize("limit", [float("inf"), 2])
    def test_clipping_a_huge_gradient(self, limit: float) -> None:
        train, layer = self.xb.train, self._layer()
        optimizer = train.optimizer(layer, "sgd", lr=1)
        (layer.bias * self.xb.move(self.tensor([1e20, 0]))).sum().backward()
        norm = float(train.step(optimizer, clip_norm=limit))
        # An accelerator is not asked whether the squares overflowed, so there the norm is infinite.
        is_exact = self.xb.device == "cpu"
        assert norm == pytest.approx(1e20 if is_exact else np.inf)
        moved = 1e20 if limit > 2 else 2 * is_exact
        np.testing.assert_allclose(self.values(layer.bias), BIAS - [moved, 0], rtol=1e-5)

    @needs_api(2)
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"momentum": 0.5},
            {"weight_decay": 0.5},
            {"name": "adam"},
            {"name": "adamw", "weight_decay": 0.5},
        ],
    )
    def test_sparse_gradients_step_as_dense_ones(self, options: dict[str, Any]) -> None:
        xb, start = self.xb, X[:4, :2].copy()
        sparse, dense = (
            xb.move(offered(self.harness.sparse_embedding(start), "sparse gradient")) for _ in "12"
        )
        norms = []
        for table in (sparse, dense):
            optimizer, scaler = (
                xb.train.optimizer(table, **{"name": "sgd", "lr": 0.1, **options}),
                xb.train.scaler(),
            )
            for rows in ([1, 1, 3], [0, 1, 0]):
                picks = xb.to_tensor(np.eye(4, dtype="float32")[rows])
                output = (
                    table(xb.to_tensor(np.array(rows))) if table is sparse else picks @ table.weight
                )
                scaler.scale((output * output).sum()).backward()
                norms.append(float(xb.train.step(optimizer, clip_norm=0.5, scaler=scaler)))
        np.testing.assert_allclose(norms[:2], norms[2:], rtol=1e-5)
        np.testing.assert_allclose(self.values(sparse.weight), self.values(dense.weight), atol=1e-6)

    @needs_api(2)
    @pytest.mark.parametrize("poison", [np.nan, np.inf])
    def test_a_step_that_is_not_finite_is_skipped(self, poison: float) -> None:
        train, layer = self.xb.train, self._layer()
        options: dict[str, Any] = {"weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}
        optimizer = train.optimizer(layer, "adamw", lr=0.1, **options)
        for share in (poison, 1, poison, 1):
            self._backward(layer, share=share)
            norm = train.step(optimizer, clip_norm=0.5, skip_nonfinite=True)
            assert np.isfinite(float(norm)) == (share == 1)
        expected = reference("adamw", options, 0.5, [0.1] * 2)
        np.testing.assert_allclose(self._output(layer), expected, atol=2e-5)

    @needs_api(2)
    def test_skipping_for_ever_warns(self) -> None:
        layer = self._layer()
        optimizer = self.xb.train.optimizer(layer, "sgd", lr=0.1)

        def train_on_nan() -> None:
            for _ in range(50):
                self._backward(layer, share=np.nan)
                self.xb.train.step(optimizer, skip_nonfinite=True)

        with pytest.warns(RuntimeWarning, match="50 steps .* all skipped"):
            train_on_nan()

    @needs_api(2)
    @on_ranks
    def test_every_rank_skips_if_one_must(self) -> None:
        xb, train = self.xb, self.xb.train
        for strategy in self._strategies():
            model = train.wrap(self._layer(), strategy)
            own = self._layer()  # whose gradients no other rank sees
            optimizer, scaler = (
                train.optimizer([model, own], "sgd", lr=0.1),
                train.scaler(initial=8),
            )
            for victim in (model, own, None):
                for each in (model, own):
                    output = each(xb.to_tensor(X))
                    poison = np.inf if each is victim and xb.rank == 1 else 1
                    scaler.scale((output * output).mean() * poison).backward()
                train.step(optimizer, clip_norm=100, scaler=scaler)
                scaler.update()
            assert scaler.value == 2
            for each in (model, own):
                np.testing.assert_allclose(
                    self._output(each), reference("sgd", _PLAIN, None, [0.1]), atol=2e-5
                )

    @needs_api(2)
    def test_the_scaler_adapts_and_leaves_the_result_alone(self) -> None:
        train, layers = self.xb.train, [self._layer(), self._layer()]
        optimizers = [train.optimizer(layer, "sgd", lr=0.1) for layer in layers]
        scaler, values = train.scaler(initial=1024, growth_interval=2), []
        for poison in (1, np.inf, 1, 1, 1):
            for layer, optimizer, share in zip(layers, optimizers, (poison, 1), strict=True):
                output = layer(self.xb.to_tensor(X))
                scaler.scale((output * output).mean() * share).backward()
                train.step(optimizer, clip_norm=0.5, scaler=scaler)
            state, scaler = json.loads(json.dumps(scaler.state_dict())), train.scaler()
            scaler.load_state_dict(state)
            scaler.update()
            values.append(scaler.value)
        assert values == [1024, 512, 512, 1024, 1024]
        for layer, steps in zip(layers, (4, 5), strict=True):
            expected = reference("sgd", _PLAIN, 0.5, [0.1] * steps)
            np.testing.assert_allclose(self._output(layer), expected, atol=2e-5)

    @needs_api(2)
    def test_a_scaler_that_is_half_used_is_refused(self) -> None:
        train, layer = self.xb.train, self._layer()
        optimizer, scaler = train.optimizer(layer, "sgd", lr=0), train.scaler()
        self._backward(layer)
        with refused(RuntimeError, "has scaled no loss"):
            train.step(optimizer, scaler=scaler)
        scaler.scale(layer.bias.sum()).backward()
        train.step(optimizer)
        with refused(RuntimeError, "scaler=scaler"):
            scaler.update()
        with refused(ValueError, "version 2"):
            scaler.load_state_dict({**scaler.state_dict(), "version": 2})
        with refused(ValueError, "initial must be above 0"):
            train.scaler(initial=0)

    @needs_api(2)
    def test_float16_keeps_tiny_gradients_under_a_scaler(self) -> None:
        train, layer = self.xb.train, self._layer()
        optimizer, scaler = train.optimizer(layer, "sgd", lr=1e7), train.scaler(initial=2**24)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with train.autocast("float16"):
                output = layer(self.xb.to_tensor(X))
        warned = any("no effect" in str(warning.message) for warning in caught)
        assert self.xb.describe(output).dtype == ("float32" if warned else "float16")
        output = self.xb.move(output, dtype="float32")
        scaler.scale((output * output).mean() * 1e-8).backward()
        train.step(optimizer, scaler=scaler)
        np.testing.assert_allclose(
            self._output(layer), reference("sgd", _PLAIN, None, [0.1]), atol=5e-3
        )

    @needs_api(2)
    def test_an_average_trails_the_parameters_and_copies_the_statistics(self) -> None:
        xb, train = self.xb, self.xb.train
        layer, norm = self._layer(), xb.move(self.harness.batch_norm(2))
        model = self.harness.sequential(layer, norm)
        average, optimizer = train.average(model, 0.75), train.optimizer(layer, "sgd", lr=0.1)
        expected = self._output(layer)
        for _ in range(3):
            self._backward(layer)
            norm(layer(xb.to_tensor(X)))
            train.step(optimizer)
            average.update()
            expected = 0.75 * expected + 0.25 * self._output(layer)
        np.testing.assert_allclose(self._output(average.model[0]), expected, atol=1e-5)
        assert type(average.model) is type(model)
        assert not self.harness.tracks_gradient(average.model[0].weight)
        assert self.harness.tracks_gradient(layer.weight)
        norm.eval()
        x = xb.to_tensor(X[:, :2].copy())
        assert self.values(average.model[1](x)) == self.values(norm(x))

        other = train.average(self.harness.sequential(self._layer(), norm))
        other.load_state_dict(average.state_dict())
        np.testing.assert_allclose(self._output(other.model[0]), expected, atol=1e-5)
        with refused(ValueError, "missing"):
            other.load_state_dict({})
        with refused(ValueError, "decay must be from 0 to 1"):
            train.average(model, 999)
        model[0] = self.harness.sequential(layer, self._layer())
        with refused(ValueError, "changed since its average was made"):
            average.update()

    @needs_api(2)
    def test_the_average_of_a_half_model_is_float32(self) -> None:
        layer = self.xb.move(self._layer(), dtype="bfloat16")
        average = self.xb.train.average(layer)
        average.update()
        dtypes = [self.xb.describe(each.bias).dtype for each in (layer, average.model)]
        assert dtypes == ["bfloat16", "float32"]
