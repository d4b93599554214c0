"""The model and the loss, on torch."""

from torch import nn


def build_model():
    return nn.Sequential(
        nn.Linear(64, 128),
        nn.LayerNorm(128),
        nn.GELU(),
        nn.Linear(128, 128),
        nn.GELU(),
        nn.Linear(128, 10),
    )


def loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels)
