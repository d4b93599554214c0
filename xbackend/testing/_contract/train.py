"""The train group's contract. Optimizers are held to a reference written in numpy."""

from __future__ import annotations

import copy
import gc
import json
import warnings
from typing import Any

import numpy as np
import pytest

import xbackend
from xbackend.testing._contract.base import Contract, on_ranks, refused

_RANDOM = np.random.RandomState(0)
_WEIGHT, _BIAS, _X = (_RANDOM.randn(*shape).astype("float32") for shape in ((2, 3), (2,), (12, 3)))


def _reference(name: str, options: dict[str, Any], clip: float | None, rates: list[float]) -> Any:
    """Return a linear layer's outputs after steps on the mean square, with torch's arithmetic."""
    parameters = [_WEIGHT.astype("float64"), _BIAS.astype("float64")]
    first, second = [np.zeros_like(p) for p in parameters], [np.zeros_like(p) for p in parameters]
    decays = [options["weight_decay"], 0 if options.get("no_decay") else options["weight_decay"]]
    scales = [0.5 if options.get("groups") else 1, 1]
    for step, rate in enumerate(rates, 1):
        slope = (_X @ parameters[0].T + parameters[1]) / len(_X)
        gradients = [slope.T @ _X, slope.sum(0)]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        for i, gradient in enumerate(gradients):
            lr = rate * scales[i]
            gradient = gradient * (min(1, clip / (norm + 1e-6)) if clip else 1)
            if name == "adamw":
                parameters[i] *= 1 - lr * decays[i]
            else:
                gradient = gradient + decays[i] * parameters[i]
            if name == "sgd":
                first[i] = update = options.get("momentum", 0) * first[i] + gradient
            else:
                first[i] = 0.8 * first[i] + 0.2 * gradient
                second[i] = 0.9 * second[i] + 0.1 * gradient**2
                update = first[i] / (1 - 0.8**step) / (np.sqrt(second[i] / (1 - 0.9**step)) + 1e-3)
            parameters[i] -= lr * update
    return _X @ parameters[0].T + parameters[1]


class TrainContract(Contract):
    """Wrapping, optimizers, freezing and metrics."""

    def _layer(self, shift: float = 0) -> Any:
        return self.xb.move(self.harness.linear(_WEIGHT + np.float32(shift), _BIAS))

    def _output(self, model: Any) -> Any:
        with self.xb.train.no_grad():
            return self.harness.array(model(self.xb.to_tensor(_X)))

    def _backward(self, model: Any, x: Any = _X, share: float = 1) -> None:
        output = model(self.xb.to_tensor(x))
        ((output * output).mean() * share).backward()

    @pytest.mark.parametrize("clip", [None, 0.5])
    @pytest.mark.parametrize("grouped", [False, True])
    @pytest.mark.parametrize("kind", ["sgd", "sgd with momentum", "adam", "adamw"])
    def test_optimizers_match_the_reference(
        self, kind: str, grouped: bool, clip: float | None
    ) -> None:
        train, name = self.xb.train, kind.split()[0]
        options: dict[str, Any] = {"weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}
        if kind != name:
            options["momentum"] = 0.7
        if grouped:
            options.update(no_decay=["bias"], groups=[{"params": "weight$", "lr_scale": 0.5}])
        model = train.wrap(self._layer())
        optimizer = train.optimizer(model, name, lr=0, **options)
        train.optimizer(model, "adam", lr=9, weight_decay=9)  # a second one must not interfere
        rates = [0.1, 0.0, 0.2, 0.05]
        for rate in rates:
            train.set_lr(optimizer, rate)
            self._backward(model)
            norm = train.step(optimizer, clip_norm=clip)
            assert norm is None if clip is None else float(norm) > clip
        np.testing.assert_allclose(
            self._output(model), _reference(name, options, clip, rates), atol=2e-5
        )

    def test_set_lr_keeps_a_users_ratios_through_zero(self) -> None:
        train, first, second = self.xb.train, self._layer(), self._layer()
        before = self._output(first)
        optimizer = self.harness.grouped_sgd(first, second, 0.5, 0.25)
        for rate in (0, 0.1):
            train.set_lr(optimizer, rate)
        self._backward(first)
        self._backward(second)
        train.step(optimizer)
        np.testing.assert_allclose(
            self._output(first), _reference("sgd", {"weight_decay": 0}, None, [0.1]), atol=1e-5
        )
        np.testing.assert_allclose(
            (self._output(second) - before) * 4, self._output(first) - before, atol=1e-5
        )

    def test_parameters_without_a_gradient_are_skipped(self) -> None:
        train, model = self.xb.train, self._layer()
        optimizer = train.optimizer(model, "adamw", lr=0.1, weight_decay=0.5)
        self._backward(model)
        train.step(optimizer)
        before = self._output(model)
        assert float(train.step(optimizer, clip_norm=1)) == 0
        self._backward(model)
        train.zero_grad(optimizer)
        train.step(optimizer)
        assert np.array_equal(self._output(model), before)

    def test_clipping_sees_only_its_own_optimizer(self) -> None:
        train, ours, theirs = self.xb.train, self._layer(), self._layer()
        self._backward(ours)
        self._backward(theirs)
        norms = [
            float(train.step(train.optimizer(m, "sgd", lr=0), clip_norm=0.1))
            for m in (ours, theirs)
        ]
        assert norms[0] == norms[1] > 0.1

    def test_norms_are_exempt_by_type(self) -> None:
        train = self.xb.train
        norm = self.xb.move(self.harness.batch_norm(2))
        model = self.harness.sequential(self._layer(), norm)
        optimizer = train.optimizer(model, "sgd", lr=0.1, weight_decay=1, no_decay="norm")
        self._backward(model, share=0)
        train.step(optimizer)
        assert self.values(norm.weight) == [1, 1]
        np.testing.assert_allclose(self.values(model[0].bias), _BIAS * 0.9, rtol=1e-6)

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"name": "adamax"}, "name must be one of"),
            ({"lr": -1}, "lr must be at least 0"),
            ({"momentum": 0.9}, "no momentum"),
            ({"betas": (0.9, 1)}, "betas"),
            ({"no_decay": ["biases"]}, "Did you mean 'bias'"),
            ({"groups": [{"params": "head"}]}, "matches no parameter"),
            ({"groups": [{"params": "("}]}, "regular expression"),
            ({"groups": [{"params": "bias", "lr": 1}]}, "A key of groups"),
        ],
    )
    def test_bad_optimizer_options(self, options: dict[str, Any], words: str) -> None:
        with refused(ValueError, words):
            self.xb.train.optimizer(self._layer(), **{"name": "adam", "lr": 0.1, **options})

    def test_arguments_of_the_wrong_kind(self) -> None:
        with refused(TypeError, "optimizer"):
            self.xb.train.step(self._layer())
        with refused(TypeError, "model"):
            self.xb.train.wrap([self._layer()])

    def test_one_process_wraps_nothing(self) -> None:
        model = self._layer()
        assert self.xb.train.wrap(model) is self.xb.train.wrap(model, "fsdp") is model
        with self.xb.train.no_sync(model), self.xb.train.no_grad():
            assert not self.harness.tracks_gradient(model(self.xb.to_tensor(_X)))
        assert self.harness.tracks_gradient(model(self.xb.to_tensor(_X)))

    def test_autocast_works_or_warns(self) -> None:
        model = self._layer()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with self.xb.train.autocast("bfloat16"):
                dtype = self.xb.describe(model(self.xb.to_tensor(_X))).dtype
        warned = any("no effect" in str(warning.message) for warning in caught)
        assert dtype == ("float32" if warned else "bfloat16")
        with refused(ValueError, "loss scaling"):
            self.xb.train.autocast("float16")

    def test_frozen_puts_the_flags_back(self) -> None:
        train, tracks = self.xb.train, self.harness.tracks_gradient
        model = self.harness.sequential(self._layer(), self._layer())
        train.set_trainable(model[0], False)
        with pytest.raises(ZeroDivisionError), train.frozen(model):
            _ = 1 / tracks(model[1].weight)
        assert (tracks(model[0].weight), tracks(model[1].weight)) == (False, True)

    @pytest.mark.parametrize("affine", [True, False])
    def test_frozen_norms_stay_frozen(self, affine: bool) -> None:
        train = self.xb.train
        model = self.harness.sequential(self._layer(), self.xb.move(self.harness.batch_norm(2)))
        self._backward(model)
        model.eval()
        before = self._output(model)
        assert train.frozen_norms(model) == []
        train.freeze_norms(model, affine=affine)
        for each in (model, copy.deepcopy(model)):
            train.set_trainable(each, True)
            each.train()
            self._backward(each, _X + 5)
            assert np.array_equal(self._output(each), before)
            assert train.frozen_norms(each) == ["1"]
            trainable = [self.harness.tracks_gradient(p) for p in each[1].parameters()]
            assert sum(trainable) == (0 if affine else 2)

    def test_metrics(self) -> None:
        metrics = xbackend.Metrics(self.xb)
        graph = self.harness.leaf(np.array([0.5], "float32")) * 2
        metrics.update(
            {"loss": graph, "big": self.tensor(2**24), "hit": self.tensor(1, "bool")}, n=0.1
        )
        metrics.update({"loss": 4, "big": self.tensor(1, "int64")}, n=self.tensor(2, "int64"))
        for nothing in (0, self.tensor(0)):
            metrics.update({"loss": self.tensor(np.nan), "never": 1}, n=nothing)
        with refused(ValueError, "'a/b' must be one real number"):
            metrics.update({"loss": 9, "a": {"b": self.tensor([1, 2])}})
        expected = {"big": (2**24 * 0.1 + 2) / 2.1, "hit": 1, "loss": 8.1 / 2.1}
        assert metrics.compute() == metrics.compute() == pytest.approx(expected, rel=1e-14)
        assert not any(self.harness.tracks_gradient(t) for t in metrics._device[0].values())
        state = json.loads(json.dumps(metrics.state_dict()))
        metrics.reset()
        assert metrics.compute() == {}
        metrics.load_state_dict(state)
        assert metrics.compute() == pytest.approx(expected, rel=1e-14)

    @on_ranks
    def test_ranks_train_as_one_process_would(self) -> None:
        xb = self.xb
        for strategy in ("ddp", "fsdp"):
            try:
                model = xb.train.wrap(self._layer(shift=xb.rank), strategy)
            except xbackend.UnsupportedError:
                assert (strategy, xb.device) == ("fsdp", "cpu")
                continue
            assert xb.train.wrap(model, strategy) is model
            optimizer = xb.train.optimizer(model, "sgd", lr=0.1, momentum=0.7, weight_decay=0.3)
            for _ in range(3):
                for index, half in enumerate(np.split(_X[xb.rank :: xb.world_size], 2)):
                    with xb.train.no_sync(model, enabled=index == 0):
                        self._backward(model, half, 0.5)
                xb.train.step(optimizer, clip_norm=0.5)
            expected = _reference("sgd", {"weight_decay": 0.3, "momentum": 0.7}, 0.5, [0.1] * 3)
            np.testing.assert_allclose(self._output(model), expected, atol=2e-5)

    @on_ranks
    def test_an_optimizer_from_before_wrap_trains_or_is_refused(self) -> None:
        for strategy in ("ddp", "fsdp"):
            layer = self._layer()
            optimizer = self.xb.train.optimizer(layer, "sgd", lr=0.1)
            try:
                model = self.xb.train.wrap(layer, strategy)
                self._backward(model)
                self.xb.train.step(optimizer)
            except xbackend.UnsupportedError:
                assert strategy == "fsdp"
                continue
            expected = _reference("sgd", {"weight_decay": 0}, None, [0.1])
            np.testing.assert_allclose(self._output(model), expected, atol=2e-5)

    @on_ranks
    def test_no_sync_keeps_gradients_local(self) -> None:
        xb, layer = self.xb, self._layer()
        model = xb.train.wrap(layer)
        with xb.train.no_sync(model):
            self._backward(model, _X + xb.rank)
        assert (
            len({str(g) for g in xb.dist.gather_objects(self.values(layer.bias.grad))})
            == xb.world_size
        )

    @on_ranks
    def test_a_model_outlives_its_wrapper(self) -> None:
        layer = self._layer()
        model = self.xb.train.wrap(layer)
        assert model is not layer
        model = self.xb.unwrap(model)
        gc.collect()
        self._backward(model)
        assert model is layer
        assert np.any(self.values(layer.bias.grad))

    @on_ranks
    def test_different_models_are_refused(self) -> None:
        rows = 1 + (self.xb.rank == 1)
        with refused(ValueError, "rank 1 has other parameters"):
            self.xb.train.wrap(self.harness.linear(_WEIGHT[:rows], _BIAS[:rows]))
