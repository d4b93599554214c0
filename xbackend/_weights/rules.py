"""How each kind of layer differs between torch's layout and Paddle's."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from xbackend._weights.live import Layer, locate
from xbackend.hookspecs.state import WeightRule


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


def rules_for(node: Layer) -> LayerRules:
    """Return the rules for a layer's kind. Those for weights that it lacks do no harm."""
    match node.parts.kind:
        case "linear":
            # Weight norm, spectral norm and pruning keep the matrix under these other names.
            names = ["weight", "weight_v", "weight_orig", "weight_mask"]
            return LayerRules([WeightRule(name, transpose=True) for name in names])
        case "bilinear":
            return LayerRules([WeightRule("bias", torch_shape=(-1,), paddle_shape=(1, -1))])
        case "batch_norm":
            rules = [WeightRule("running_mean", "_mean"), WeightRule("running_var", "_variance")]
            return LayerRules(rules, counter="num_batches_tracked")
        case "instance_norm":
            return LayerRules([WeightRule("weight", "scale")])
        case "layer_norm":
            shape, names = node.parts.normalized_shape, ["weight", "bias"]
            return LayerRules([WeightRule(n, torch_shape=shape, paddle_shape=(-1,)) for n in names])
        case "prelu":
            return LayerRules([WeightRule("weight", "_weight")])
        case "rnn":
            return _stacked_rnn(node)
        case "rnn_cell" if "weight_ih" in node.parts.tensors:
            return LayerRules(zeros={"bias_ih": "weight_ih", "bias_hh": "weight_ih"})
        case "attention" | "separate_attention":
            return _attention(packed=node.parts.kind == "attention")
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


def _stacked_rnn(node: Layer) -> LayerRules:
    own = node.parts.tensors
    two_way = "weight_ih_l0_reverse" in own
    directions = {"": "cell_fw", "_reverse": "cell_bw"} if two_way else {"": "cell"}
    projected = any(
        locate(node, name) for name in ("weight_hr_l0", f"0.{directions['']}.weight_ho")
    )
    parts = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    rules = LayerRules(either_name=True)
    exposed, in_cells = [], []
    for depth in itertools.takewhile(lambda d: f"weight_ih_l{d}" in own, itertools.count()):
        for direction, attribute in directions.items():
            suffix, cell = f"_l{depth}{direction}", f"{depth}.{attribute}."
            for part in parts:
                rules.weights.append(WeightRule(part + suffix, cell + part))
                in_cells.append(cell + part)
                if part + suffix in own:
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
