"""One small model, with random weights, of each of timm's families. A family is a module of timm."""

import contextlib
import copy
import re

import torch

# torchvision's wheel is built for CUDA. Beside the CPU torch, its import fails without these two.
for _name in ("nms", "qnms"):
    with contextlib.suppress(RuntimeError):
        torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm  # noqa: E402

SMALL = ("test", "zepto", "atto", "femto", "pico", "nano", "xxs", "xxtiny", "xs", "tiny", "small")


def families():
    return [name for name in timm.list_modules() if timm.list_models(module=name)]


def build(family):
    """The model's name, the model, and a function that makes the keyword arguments of a call."""
    name = smallest(timm.list_models(module=family))
    for size in (64, 128, None):
        for options in ({"img_size": size}, {}) if size else ({},):
            with contextlib.suppress(Exception) if size else contextlib.nullcontext():
                model = timm.create_model(name, num_classes=10, **options)
                shape = (3, size, size) if size else model.pretrained_cfg["input_size"]
                model = shallow(model, torch.randn(2, *shape))
                return name, model, lambda batch, _, shape=shape: {"x": torch.randn(batch, *shape)}
    raise AssertionError("unreachable")


def smallest(names):
    """Of the three whose names sound smallest, the one with the fewest parameters."""

    def sound(name):
        word = next((i for i, word in enumerate(SMALL) if word in name), len(SMALL))
        large = bool(re.search("large|huge|giant|xl|_[lh]$", name))
        return large, word, [int(digits) for digits in re.findall(r"\d+", name)], len(name)

    def parameters(name):
        with torch.device("meta"):
            return sum(each.numel() for each in timm.create_model(name).parameters())

    return min(sorted(names, key=sound)[:3], key=parameters)


def shallow(model, images):
    """The model with at most two alike blocks in a row, if it still runs without the others."""

    def run(candidate):
        with torch.no_grad():
            return [candidate.train(training)(images) for training in (True, False)]

    def outline(block):
        return type(block), [each.shape for each in block.parameters()]

    run(model)
    cut = copy.deepcopy(model)
    for row in list(cut.modules()):
        if isinstance(row, (torch.nn.Sequential, torch.nn.ModuleList)):
            outlines = [outline(block) for block in row]
            for i in range(len(row) - 1, 1, -1):
                if outlines[i][1] and outlines[i] == outlines[i - 1] == outlines[i - 2]:
                    del row[i]
    with contextlib.suppress(Exception):
        run(cut)
        return cut
    return model
