"""One small model, with random weights, of each of timm's families, which are its modules."""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import re
from unittest import mock

import torch

# torchvision's wheel is built for CUDA. Beside the CPU torch, its import fails without these two.
for _name in ("nms", "qnms"):
    with contextlib.suppress(RuntimeError):
        torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm  # noqa: E402

SMALL = ("test", "zepto", "atto", "femto", "pico", "nano", "xxs", "xxtiny", "xs", "tiny", "small")
WIDTHS = r"(embed_)?dims?|channels|widths|head_dim|num_features|neck_chans"
DEPTHS = r"depths?|layers|stages|num_blocks"


def families():
    return [name for name in timm.list_modules() if timm.list_models(module=name)]


def build(family):
    """The model's name, the model, and a function that makes the keyword arguments of a call."""
    name = smallest(timm.list_models(module=family))
    module = importlib.import_module(f"timm.models.{family}")
    failure = None
    for size, narrow, told in itertools.product((64, 128, None), (4, 2, 1, 0), (True, False)):
        options = {"img_size": size} if size and told else {}
        builder = functools.partial(build_smaller, narrow)
        try:
            with mock.patch.object(module, "build_model_with_cfg", builder, create=True):
                model = timm.create_model(name, num_classes=10, **options)
            shape = (3, size, size) if size else model.pretrained_cfg["input_size"]
            model = shallow(model, torch.randn(2, *shape))
            return name, model, lambda batch, _, shape=shape: {"x": torch.randn(batch, *shape)}
        except Exception as error:
            failure = error
    raise failure


def build_smaller(narrow, kind, *args, **given):
    """Build with fewer blocks, and widths divided by `narrow`. With 0, build as usual."""
    parameters = inspect.signature(kind).parameters.values()
    settings = {**{each.name: each.default for each in parameters}, **given} if narrow else {}
    for key, value in settings.items():
        several = isinstance(value, (list, tuple)) and all(type(each) is int for each in value)
        if re.fullmatch(WIDTHS, key) and (several or type(value) is int):
            given[key] = [each // narrow for each in value] if several else value // narrow
        elif re.fullmatch(DEPTHS, key) and several:
            given[key] = [min(each, 2 if i == 0 else 1) for i, each in enumerate(value)]
        elif key == "depth" and type(value) is int:
            given[key] = min(value, 2)
    return timm.models.build_model_with_cfg(kind, *args, **given)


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
