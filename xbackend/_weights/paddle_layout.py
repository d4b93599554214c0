"""The layout of a `.pdparams` file: how each kind of layer differs there from the portable form.

It is here and not in Paddle's backend because such files are read and written without Paddle.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from xbackend.hookspecs.state import LayerParts, WeightRule


@dataclass
class LayerRules:
    """The rules for one layer. Names are relative to it.

    Attributes:
        weights: The weights that differ.
        either_name: Whether files of one layout commonly use the other layout's names for them.
        counter: The name of a count that torch keeps and Paddle does not.
        aliases: Second names in Paddle's state dict, and the weight that each stands for.
        zeros: Biases that Paddle keeps as zeros where torch has none, and for each the weight,
            by torch's name, that has as many rows.
    """

    weights: list[WeightRule] = field(default_factory=list)
    either_name: bool = False
    counter: str | None = None
    aliases: dict[str, str] = field(default_factory=dict)
    zeros: dict[str, str] = field(default_factory=dict)


# Pruning, and a norm that the backend does not report, keep the matrix under the other names.
_LINEAR = LayerRules(
    [WeightRule(n, transpose=True) for n in ("weight", "weight_v", "weight_orig", "weight_mask")]
)


def rules_for(parts: LayerParts, has: Callable[[str], bool]) -> LayerRules:
    """Return the rules for a layer, which `has` weights by name. Others' rules do no harm."""
    match parts.kind:
        case "linear":
            return _LINEAR
        case "bilinear":
            return LayerRules([WeightRule("bias", torch_shape=(-1,), paddle_shape=(1, -1))])
        case "batch_norm":
            rules = [WeightRule("running_mean", "_mean"), WeightRule("running_var", "_variance")]
            return LayerRules(rules, counter="num_batches_tracked")
        case "instance_norm":
            return LayerRules([WeightRule("weight", "scale")])
        case "layer_norm":
            shape, names = parts.normalized_shape, ["weight", "bias"]
            return LayerRules([WeightRule(n, torch_shape=shape, paddle_shape=(-1,)) for n in names])
        case "prelu":
            return LayerRules([WeightRule("weight", "_weight")])
        case "rnn":
            return _stacked_rnn(has)
        case "rnn_cell" if has("weight_ih"):
            return LayerRules(zeros={"bias_ih": "weight_ih", "bias_hh": "weight_ih"})
        case "attention" | "separate_attention":
            return _attention(packed=parts.kind == "attention")
        case "decoder_layer":
            return LayerRules([WeightRule("multihead_attn", "cross_attn")])
    return LayerRules()


def _attention(*, packed: bool) -> LayerRules:
    weights = [f"{part}_proj.weight" for part in "qkv"]
    if packed:
        rules = [WeightRule("in_proj_weight", weights, transpose=True)]
    else:
        rules = [WeightRule(name.replace(".", "_"), name, transpose=True) for name in weights]
    rules.append(WeightRule("in_proj_bias", [f"{part}_proj.bias" for part in "qkv"]))
    return LayerRules(rules, either_name=True)


def _stacked_rnn(has: Callable[[str], bool]) -> LayerRules:
    two_way = has("weight_ih_l0_reverse")
    directions = {"": "cell_fw", "_reverse": "cell_bw"} if two_way else {"": "cell"}
    projected = has("weight_hr_l0") or has(f"0.{directions['']}.weight_ho")
    parts = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    rules = LayerRules(either_name=True)
    exposed, in_cells = [], []
    for depth in itertools.takewhile(lambda d: has(f"weight_ih_l{d}"), itertools.count()):
        for direction, attribute in directions.items():
            suffix, cell = f"_l{depth}{direction}", f"{depth}.{attribute}."
            for part in parts:
                rules.weights.append(WeightRule(part + suffix, cell + part))
                in_cells.append(cell + part)
                if has(part + suffix):
                    exposed.append(part + suffix)
                else:
                    rules.zeros[cell + part] = f"weight_ih{suffix}"
            if projected:
                rule = WeightRule(f"weight_hr{suffix}", f"{cell}weight_ho", transpose=True)
                rules.weights.append(rule)
                in_cells.append(f"{cell}weight_ho")
    # Paddle also lists its cells' weights under torch's names, but pairs the two by position. With
    # a projection they are then the wrong ones, so only the cells are trusted.
    rules.aliases = dict(zip(exposed, in_cells, strict=False))
    return rules
