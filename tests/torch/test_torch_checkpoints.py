"""What only torch's optimizers keep."""

import pytest
import torch

import xbackend
from xbackend.testing import check_resume

xb = xbackend.get("torch")


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
        torch.optim.SparseAdam,
        torch.optim.Adagrad,
    ],
)
def test_sparse_gradients_resume_bit_for_bit(make):
    def build():
        model = torch.nn.Embedding(20, 3, sparse=True)
        return {"model": model, "optimizer": make(model.parameters())}

    def step(job):
        job["model"](torch.randint(20, (8,))).square().sum().backward()
        xb.train.step(job["optimizer"])

    check_resume(xb, build, step)
