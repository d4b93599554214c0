"""Every scheduler of the framework resumes at the rates that it would have gone on with."""

import importlib
import inspect

import numpy as np
import pytest

import xbackend
from programs import selected_backend

framework = importlib.import_module(selected_backend())
IS_TORCH = selected_backend() == "torch"
lr = framework.optim.lr_scheduler if IS_TORCH else framework.optimizer.lr


def torch_arguments(optimizer):
    def parts():
        return [lr.ConstantLR(optimizer, 0.5, 2), lr.CosineAnnealingWarmRestarts(optimizer, 2, 2)]

    return {
        "LambdaLR": lambda: [lambda epoch: 0.9**epoch],
        "MultiplicativeLR": lambda: [lambda epoch: 0.9],
        "StepLR": lambda: [3],
        "MultiStepLR": lambda: [[3, 9]],
        "ConstantLR": lambda: [0.5, 9],
        "LinearLR": lambda: [0.1, 1, 12],
        "ExponentialLR": lambda: [0.9],
        "PolynomialLR": lambda: [20],
        "CosineAnnealingLR": lambda: [5],
        "CosineAnnealingWarmRestarts": lambda: [2, 2],
        "CyclicLR": lambda: [0.01, 0.1, 3],
        "OneCycleLR": lambda: [0.1, 20],
        "ReduceLROnPlateau": lambda: ["min", 0.5, 2],
        "SequentialLR": lambda: [parts(), [2]],
        "ChainedScheduler": lambda: [parts()],
    }


PADDLE_ARGUMENTS = {
    "NoamDecay": lambda: [16, 9],
    "PiecewiseDecay": lambda: [[3, 9], [0.1, 0.05, 0.01]],
    "NaturalExpDecay": lambda: [0.1, 0.1],
    "InverseTimeDecay": lambda: [0.1, 0.1],
    "PolynomialDecay": lambda: [0.1, 4, 0.001, 1.0, True],
    "LinearWarmup": lambda: [lr.CosineAnnealingWarmRestarts(0.1, 2, 2), 2, 0, 0.1],
    "ExponentialDecay": lambda: [0.1, 0.9],
    "MultiStepDecay": lambda: [0.1, [3, 9]],
    "StepDecay": lambda: [0.1, 3],
    "LambdaDecay": lambda: [0.1, lambda epoch: 0.9**epoch],
    "MultiplicativeDecay": lambda: [0.1, lambda epoch: 0.9],
    "ReduceOnPlateau": lambda: [0.1, "min", 0.5, 2],
    "CosineAnnealingDecay": lambda: [0.1, 5],
    "CosineAnnealingWarmRestarts": lambda: [0.1, 2, 2],
    "OneCycleLR": lambda: [0.1, 20],
    "CyclicLR": lambda: [0.01, 0.1, 3],
    "LinearLR": lambda: [0.1, 12],
}
NAMES = [
    name
    for name, kind in vars(lr).items()
    if inspect.isclass(kind) and issubclass(kind, lr.LRScheduler) and "LRScheduler" not in name
]


def build(name):
    model, kind = framework.nn.Linear(2, 2), getattr(lr, name)
    if IS_TORCH:
        optimizer = framework.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        first = [] if name == "ChainedScheduler" else [optimizer]
        scheduler = kind(*first, *torch_arguments(optimizer)[name]())
    else:
        scheduler = kind(*PADDLE_ARGUMENTS[name]())
        optimizer = framework.optimizer.Momentum(scheduler, parameters=model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def rates(job, count):
    xb, found = xbackend.get(), []
    for _ in range(count):
        job["model"](xb.to_tensor(np.ones((1, 2), "f"))).sum().backward()
        optimizer = job["optimizer"]
        found.append(optimizer.param_groups[0]["lr"] if IS_TORCH else optimizer.get_lr())
        xb.train.step(optimizer)
        job["scheduler"].step(*[1.0] * ("Plateau" in type(job["scheduler"]).__name__))
    return found


@pytest.mark.parametrize("name", NAMES)
def test_the_rates_go_on(name, tmp_path):
    checkpoints, job = xbackend.Checkpoints(xbackend.get(), tmp_path), build(name)
    rates(job, 8)
    checkpoints.save(8, job)
    expected = rates(job, 9)
    # Paddle's optimizer holds its scheduler, so either one brings it back.
    for names in [job] if IS_TORCH else [("model", "optimizer"), ("scheduler",)]:
        job = build(name)
        checkpoints.restore({key: job[key] for key in names})
        assert rates(job, 9) == expected
