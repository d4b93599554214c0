"""A translated model's training step beside a hand-written one, and the cost of translating.

    python benchmarks/translation.py [steps | bert]

It needs torchvision, transformers and psutil. Each part runs in a process of its own.
"""

import importlib
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from timers import medians, show

import xbackend

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests" / "support"), str(ROOT / "examples" / "gpt")]
GPT = {"width": 256, "heads": 4, "depth": 4, "context": 128, "vocabulary": 2048}
IMAGES, SENTENCES = (4, 3, 96, 96), (4, GPT["context"])


def vision_libraries():
    return importlib.import_module("translation_zoo").vision_libraries()


def write(folder):
    import torch

    resnet = vision_libraries()[0].models.resnet18()
    xbackend.translate(resnet, Path(folder, "resnet"), (torch.randn(2, *IMAGES[1:]),))
    gpt = importlib.import_module("model").GPT(**GPT)
    xbackend.translate(gpt, Path(folder, "gpt"), tuple(torch.randint(100, (2, 2, GPT["context"]))))


def handwritten_gpt(fused, width, heads, depth, context, vocabulary):
    """The example's GPT as a Paddle user would write it, with either kind of attention."""
    import paddle
    from paddle import nn
    from paddle.nn import functional as F

    hidden = paddle.full([context, context], -np.inf).triu(1)

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        def forward(self, x):
            qkv = self.qkv(self.attention_norm(x)).reshape([0, 0, 3, heads, -1])
            if fused:
                mixed = F.scaled_dot_product_attention(*qkv.unbind(2), is_causal=True)
            else:
                query, key, value = qkv.transpose([2, 0, 3, 1, 4]).unbind()
                scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
                mixed = (F.softmax(scores + hidden) @ value).transpose([0, 2, 1, 3])
            x = x + self.projection(mixed.reshape(x.shape))
            return x + self.mlp(self.mlp_norm(x))

    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = (
                nn.Embedding(vocabulary, width),
                nn.Embedding(context, width),
            )
            self.blocks = nn.Sequential(*(Block() for _ in range(depth)), nn.LayerNorm(width))

        def forward(self, tokens, targets):
            x = self.blocks(self.tokens(tokens) + self.positions(paddle.arange(tokens.shape[1])))
            logits = paddle.matmul(x, self.tokens.weight, transpose_y=True)
            return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return Model()


def time_steps(folder):
    xb = xbackend.get("paddle")
    import paddle

    def step(model, loss):
        optimizer = xb.train.optimizer(model, "adamw", lr=1e-4)
        return lambda: (loss(model).backward(), xb.train.step(optimizer))

    images, labels = paddle.randn(IMAGES), paddle.randint(1000, shape=IMAGES[:1])
    tokens = paddle.randint(GPT["vocabulary"], shape=SENTENCES)
    contests = {
        "resnet": (
            {"paddle.vision": paddle.vision.models.resnet18()},
            lambda model: paddle.nn.functional.cross_entropy(model(images), labels),
        ),
        "gpt": (
            {
                "hand-written, matmul and softmax": handwritten_gpt(False, **GPT),
                "hand-written, scaled_dot_product_attention": handwritten_gpt(True, **GPT),
            },
            lambda model: model(tokens, tokens),
        ),
    }
    for name, (models, loss) in contests.items():
        models["translated"] = xbackend.load_translated(Path(folder, name))
        rivals = {label: step(model, loss) for label, model in models.items()}
        show(f"A training step of {name}", medians(rivals, rounds=9), 1e-3, "ms")


def translate_bert(folder):
    """Sample the memory of this process and its child, from before the model is built."""
    vision_libraries()
    import psutil
    import torch
    from transformers import BertConfig, BertModel

    process, peaks, done = psutil.Process(), [0, 0], threading.Event()

    def sample():
        while not done.wait(0.1):
            try:
                sizes = [each.memory_info().rss for each in (process, *process.children())]
            except psutil.NoSuchProcess:
                continue
            peaks[:] = max(peaks[0], sum(sizes)), max(peaks[1], *sizes)

    imported = process.memory_info().rss
    model = BertModel(BertConfig())
    size = sum(parameter.nbytes for parameter in model.parameters())
    given = {"input_ids": torch.randint(1000, (2, 32)), "attention_mask": torch.ones(2, 32).long()}
    dynamic = {name: {0: "batch", 1: "length"} for name in given}
    threading.Thread(target=sample, daemon=True).start()
    start, before = time.perf_counter(), sum(process.cpu_times()[:4])
    print(xbackend.translate(model, Path(folder, "bert"), kwargs=given, dynamic=dynamic))
    done.set()
    print(f"BERT-base, {size / 1e6:.0f} MB, took {time.perf_counter() - start:.0f} s")
    print(f"  processor time of both processes: {sum(process.cpu_times()[:4]) - before:.0f} s")
    print(f"  imports of torch and transformers: {imported / size:.2f} times its size")
    print(f"  peak of both processes, less those imports: {(peaks[0] - imported) / size:.2f} times")
    print(f"  peak of the larger process, with its imports: {peaks[1] / size:.2f} times")


PARTS = {"steps": [write, time_steps], "bert": [translate_bert]}

if __name__ == "__main__":
    if len(sys.argv) == 3:
        globals()[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as directory:
            for part in (each for name in sys.argv[1:] or PARTS for each in PARTS[name]):
                subprocess.run([sys.executable, __file__, part.__name__, directory], check=True)
