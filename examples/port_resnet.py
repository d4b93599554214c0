"""Port a pretrained ResNet-18 from torch to Paddle, and check it layer by layer.

    pip install huggingface_hub
    python examples/port_resnet.py

It downloads timm/resnet18.a1_in1k (47 MB) and needs both frameworks. Where they cannot share an
environment, run `--only torch` in one and then `--only paddle` in the other, in the same folder.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import xbackend


def torch_resnet18():
    """Build the network with the layer names that torchvision and timm give it."""
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU(inplace=True)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(outputs)
            self.downsample = None
            if stride != 1:
                shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

        def forward(self, x):
            y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            return self.relu(y + (x if self.downsample is None else self.downsample(x)))

    class ResNet18(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
            self.bn1 = nn.BatchNorm2d(64)
            self.relu = nn.ReLU(inplace=True)
            self.maxpool = nn.MaxPool2d(3, 2, 1)
            self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
            self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
            self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
            self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
            self.avgpool = nn.AdaptiveAvgPool2d(1)
            self.fc = nn.Linear(512, 1000)

        def forward(self, x):
            x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
            x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
            return self.fc(self.avgpool(x).flatten(1))

    return ResNet18()


def paddle_resnet18():
    from paddle.vision.models import resnet18

    return resnet18()


def download():
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        sys.exit("Run `pip install huggingface_hub`, or pass --weights.")
    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def main():
    builders = {"torch": torch_resnet18, "paddle": paddle_resnet18}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=builders, help="run one framework's side")
    parser.add_argument("--weights", help="a weight file to use instead of the download")
    parser.add_argument("--out", type=Path, default="runs/port_resnet", help="where traces go")
    args = parser.parse_args()

    weights = args.weights or download()
    images = np.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")
    traces = {name: args.out / f"{name}.trace" for name in builders}
    for name in [args.only] if args.only else builders:
        model = builders[name]()
        xbackend.load_weights(model, weights)  # This line is the whole port.
        xbackend.trace(model, images).save(traces[name])
        print(f"Wrote {traces[name]}")
    if not all(path.exists() for path in traces.values()):
        return 0

    result = xbackend.compare(traces["torch"], traces["paddle"])
    error = result.errors["(model)"]
    print(f"The logits differ by at most {error:.1e}.")
    return 0 if result.ok and error < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
