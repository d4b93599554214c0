"""Small models that each use something which a translation could get wrong."""

import collections

import torch
from torch import nn
from torch.nn import functional as F

TEXT = {0: "batch", 1: "length"}
Pair = collections.namedtuple("Pair", "first second")


class Function(nn.Module):
    """A linear layer, and a function of the module and its input."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, self.linear(x))


def sample(model, **more):
    return {"model": model, "args": (torch.randn(3, 4),), **more}


def writes_through_views():
    def function(_, x):
        y = x * 2
        earlier = y[:, :2]
        y[0].add_(1)
        y.view(-1)[1] = 5
        y.t()[1:3] *= x.t()[:2].sin()
        y[:, 3].copy_(x[:, 0])
        y[y > 1] = 0.5
        y.diagonal().mul_(3)
        counts = torch.ones(4, dtype=torch.int32)
        counts += torch.arange(4)
        unseen = x + 1
        unseen.data.clamp_(min=0)
        with torch.no_grad():
            scale = x.abs().mean()
        return y, earlier * 1, counts, unseen * scale

    return sample(Function(function))


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.3)
        self.register_buffer("assigned", torch.ones(4))
        self.register_buffer("in_place", torch.ones(4))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.offset = torch.tensor([1.0, 2, 3, 4])

    def forward(self, x):
        x = self.norm(self.linear(x)) * self.table + self.offset
        x = torch.cat([torch.tensor([]), x * torch.tensor(0.1)])
        before = self.assigned
        self.calls += 1
        if self.training:
            self.assigned = 0.9 * self.assigned + 0.1 * x.detach().square().mean(0)
            self.in_place.mul_(0.5).add_(x.detach().abs().mean(0))
        return x * before + self.in_place.clone() * self.calls


def buffers():
    return sample(Averages())


class Language(nn.Module):
    """Tied, frozen and shared parts, each kind of norm, and a loss."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 8, padding_idx=0)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norms = nn.ModuleList([nn.BatchNorm1d(8), nn.GroupNorm(2, 8)])
        self.instance = nn.InstanceNorm1d(8, affine=True)
        self.rms, self.layer = nn.RMSNorm(8), nn.LayerNorm(8)
        self.act, self.frozen = nn.PReLU(), nn.Linear(8, 8)
        self.twice = self.again = nn.Linear(8, 8)
        self.head = nn.Linear(8, 8, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen.weight.requires_grad_(False)

    def forward(self, ids, labels=None, *, scale=1.0):
        x = self.embedding(ids)
        x = self.layer(x + self.attention(x, x, x, need_weights=False)[0]).transpose(1, 2)
        x = (self.norms[0](x) + self.norms[1](x) + self.instance(x)).transpose(1, 2)
        logits = self.head(self.rms(self.again(self.act(self.frozen(self.twice(x)))))) * scale
        return {"logits": logits, "loss": F.cross_entropy(logits.transpose(1, 2), labels)}


def twin():
    ids = torch.randint(8, (3, 5))
    return {"model": Language(), "args": (ids,), "kwargs": {"labels": ids, "scale": 0.5}}


ODD = ["class", "0", "7up", 'it\'s "x"', "a b\nimport os", "sublayers", "compute", "_x", "ﬁ", "{0}"]


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(4, 4) for name in ODD})
        for name in ODD:
            self.register_parameter(name, nn.Parameter(torch.randn(4)))
            self.parts[name].register_buffer(name, torch.randn(4), persistent=len(name) % 2)

    def forward(self, ops, support, note):
        for name, part in self.parts.items():
            ops = torch.tanh(part(ops) + getattr(self, name) * getattr(part, name))
        return {note: ops + support, "note": note}


OddNames.__qualname__ = 'class """\nraise SystemExit'


def odd_names():
    args = torch.randn(3, 4), torch.randn(3, 4), '"""\'\\\n{0}'
    return {"model": OddNames(), "args": args, "dynamic": {i: {0: "in 'n'"} for i in (0, 1)}}


class Nests(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, batch, /, *more, flag=False, **options):
        x = self.linear(batch["x"]) + batch["parts"][1] * more[0] * options["weight"]
        return [Pair(x, None), {"size": x.shape[0], 3: (x.argmax(1), x > 0)}]


def nests():
    batch = {"x": torch.randn(3, 4), "parts": ("name", torch.randn(3, 4))}
    return {"model": Nests(), "args": (batch, torch.randn(1, 4)), "kwargs": {"weight": 2}}


def loss():
    model = nn.CrossEntropyLoss(torch.rand(4), label_smoothing=0.1)
    return {"model": model, "args": (torch.randn(3, 4), torch.tensor([1, -100, 3]))}


def guarded():
    return sample(Function(lambda _, x: x * 2 if x.shape[0] < 6 else x))


def random():
    def function(self, x):
        ones = torch.ones_like(x).repeat(1, 2500)
        planes = F.dropout2d(ones[..., None, None], 0.4, self.training)
        return (
            self.drop(ones),
            F.dropout(ones, 0.1),
            planes,
            F.rrelu(x + torch.randn_like(ones)[:, :4], training=True),
        )

    return sample(Function(function, drop=nn.Dropout(0.25)))


def decomposed():
    def function(_, x):
        return (
            F.soft_margin_loss(x, x.detach().sign()),
            torch.special.entr(x.sigmoid()),
            x.fliplr(),
            torch.renorm(x, 2, 0, 0.5),
        )

    return sample(Function(function))


def sizes_from_data():
    def function(_, x):
        chosen = x[x > 0]
        return chosen.view(chosen.shape[0], 1), x * x.detach().sum().item()

    return sample(Function(function))


class Inner(nn.Module):
    def forward(self, x, layer, found):
        found.append(x.square().mean())
        return layer(x)


def hands_things_around():
    def function(self, x):
        found = []
        x = self.inner(self.inner(x, self.linear, found), torch.tanh, found)
        return self.normed(x), sum(found)

    model = Function(function, inner=Inner(), normed=nn.utils.weight_norm(nn.Linear(4, 2)))
    model.linear.register_forward_hook(lambda layer, args, output: output * 2)
    return sample(model)


class KeepsNormFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def pinned():
    return sample(KeepsNormFrozen(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval())


def one_sample_in_float64():
    model = nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), nn.LayerNorm((2, 3)))
    return {"model": model.double(), "args": (torch.randn(1, 4).double(),)}


class Shifted(nn.Module):
    """At a length of 1 its tensors are empty."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)

    def forward(self, ids):
        logits = self.head(self.embedding(ids[:, :-1]))
        return logits, F.cross_entropy(logits.reshape(-1, 8), ids[:, 1:].reshape(-1))


def shifted():
    return {"model": Shifted(), "args": (torch.randint(8, (2, 6)),), "dynamic": {"ids": TEXT}}


NAMED = [
    shifted,
    writes_through_views,
    buffers,
    twin,
    odd_names,
    nests,
    loss,
    guarded,
    random,
    decomposed,
]
NAMED += [sizes_from_data, hands_things_around, pinned, one_sample_in_float64]
