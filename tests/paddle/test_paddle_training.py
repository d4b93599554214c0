"""Training in the ways that only Paddle has."""

import copy
import importlib
import sys

import pytest

import xbackend
from programs import ROOT
from xbackend.testing._local_jobs import rank_environments, run_together

xb = xbackend.get("paddle")
paddle = importlib.import_module("paddle")
nn = paddle.nn


def test_two_ranks(tmp_path):
    command = [sys.executable, str(ROOT / "tests/support/train_paddle_job.py"), str(tmp_path)]
    for done in run_together(command, rank_environments(2), 600):
        assert done.code == 0, done.output
        assert "passed check_recompute" in done.output


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy])
def test_frozen_norms_survive_a_conversion(copied, affine):
    model = nn.Sequential(nn.BatchNorm1D(2), nn.BatchNorm1D(2))
    xb.train.freeze_norms(model[0], affine=affine)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copied(model))
    assert [layer.training for layer in model] == [False, True]
    xb.train.set_trainable(model, True)
    assert (xb.train.frozen_norms(model), model[0].weight.trainable) == (["0"], not affine)


def test_our_optimizer_leaves_a_param_attr_to_others(tmp_path):
    attribute = paddle.ParamAttr(learning_rate=0.5, regularizer=paddle.regularizer.L1Decay(1.0))
    model = nn.Linear(2, 2, weight_attr=attribute)
    groups = [{"params": "weight", "lr_scale": 3}]
    job = {
        "model": model,
        "optimizer": xb.train.optimizer(model, "adam", lr=1, weight_decay=2, groups=groups),
    }
    model(paddle.ones([2])).sum().backward()
    job["optimizer"].step()
    xbackend.Checkpoints(xb, tmp_path).save(1, job)
    xbackend.Checkpoints(xb, tmp_path).restore(job)
    assert model.weight.optimize_attr == {"learning_rate": 0.5}
    assert isinstance(model.weight.regularizer, paddle.regularizer.L1Decay)
    assert model.bias.regularizer is None


def test_an_average_of_a_recurrent_layer():
    model, x = nn.LSTM(2, 3, direction="bidirect"), paddle.ones([1, 4, 2])
    average = xb.train.average(model, decay=0)
    model(x)[0].sum().backward()
    xb.train.step(xb.train.optimizer(model, "sgd", lr=1))
    average.update()
    assert paddle.allclose(average.model(x)[0], model(x)[0], atol=1e-6)


def test_an_average_of_weight_norm():
    model = nn.utils.weight_norm(nn.Linear(2, 2))
    model(paddle.ones([2]))
    average = xb.train.average(model, decay=0)
    model.weight_g.set_value(model.weight_g * 2)
    average.update()
    assert paddle.allclose(average.model(paddle.ones([2])), model(paddle.ones([2])))
