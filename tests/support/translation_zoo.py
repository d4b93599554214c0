"""Well-known models at small sizes. Each function returns the keywords for `translate`."""

import contextlib

import torch
from torch import nn

TEXT = {0: "batch", 1: "length"}


def vision_libraries():
    """Import torchvision and timm. Beside a CPU torch, the first lacks two of its operators."""
    try:
        import torchvision
    except RuntimeError:
        for name in ("nms", "qnms"):
            with contextlib.suppress(RuntimeError):
                torch.library.define(
                    f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor"
                )
        import torchvision
    import timm

    return torchvision, timm


def images(model, side=32):
    return {"model": model, "args": (torch.randn(2, 3, side, side),)}


def resnet():
    models = vision_libraries()[0].models
    return images(models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5), 64)


def mobilenet_v3():
    models = vision_libraries()[0].models
    model = models.mobilenet_v3_small(num_classes=5, width_mult=0.25)
    for index in (10, 8, 6, 5, 3):  # blocks that repeat the kind and the width of the one before
        del model.features[index]
    return images(model, 64)


def efficientnet():
    return images(vision_libraries()[1].create_model("test_efficientnet", drop_path_rate=0.3), 64)


def convnext():
    options = {"depths": (1, 1, 2, 1), "dims": (8, 8, 16, 16), "drop_path_rate": 0.3}
    return images(vision_libraries()[1].models.ConvNeXt(num_classes=5, **options))


def vit():
    return images(vision_libraries()[0].models.VisionTransformer(32, 8, 2, 2, 16, 32, 0.1, 0.1, 5))


def swin():
    models = vision_libraries()[0].models
    return images(models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=5))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 4), self.block(4, 8)])
        self.middle = self.block(8, 8)
        self.transposed = nn.ConvTranspose2d(8, 8, 2, 2)
        self.bilinear = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.up = nn.ModuleList([self.block(16, 4), self.block(8, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def block(self, inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.SiLU(inplace=True))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip((self.transposed, self.bilinear), self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def unet():
    return {**images(UNet(), 16), "dynamic": {"x": {0: "batch", 2: "height", 3: "width"}}}


def dcgan():
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(6, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.ConvTranspose2d(8, 3, 4, 2, 1, bias=False), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, True)),
        *(nn.utils.spectral_norm(nn.Conv2d(8, 1, 4)), nn.Sigmoid(), nn.Flatten(0)),
    )
    return {"model": nn.Sequential(generator, discriminator), "args": (torch.randn(4, 6, 1, 1),)}


def language(kind, config, **settings):
    vision_libraries()  # which transformers imports, if it finds them
    import transformers

    return getattr(transformers, kind)(getattr(transformers, config)(vocab_size=50, **settings))


def text(model, **more):
    ids, mask = torch.randint(3, 50, (2, 7)), torch.ones(2, 7, dtype=torch.int64)
    mask[1, 5:] = 0
    kwargs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {"model": model, "kwargs": kwargs | more, "dynamic": dict.fromkeys(kwargs, TEXT)}


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}


def bert():
    return text(language("BertForMaskedLM", "BertConfig", num_attention_heads=2, **SMALL))


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return text(language("GPT2LMHeadModel", "GPT2Config", bos_token_id=1, eos_token_id=2, **sizes))


def llama():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return text(language("LlamaForCausalLM", "LlamaConfig", **heads, **SMALL))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = language("T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0, **sizes)
    example = text(model, labels=torch.randint(3, 50, (2, 5)))
    example["dynamic"]["labels"] = {0: "batch", 1: "target"}
    return example


def whisper():
    settings = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    return {
        "model": language("WhisperForConditionalGeneration", "WhisperConfig", **settings, **tokens),
        "kwargs": {"input_features": torch.randn(2, 8, 20), "labels": torch.randint(3, 50, (2, 5))},
        "dynamic": {"input_features": {0: "batch"}, "labels": TEXT},
    }


def transformer():
    return {
        "model": nn.Transformer(16, 2, 1, 1, 32, batch_first=True),
        "args": (torch.randn(2, 7, 16), torch.randn(2, 5, 16)),
        "kwargs": {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(5)},
        "dynamic": {0: TEXT, 1: {0: "batch", 1: "target"}, "tgt_mask": {0: "target", 1: "target"}},
    }


def lstm():
    model = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.25, bidirectional=True)
    return {"model": model, "args": (torch.randn(2, 7, 4),), "dynamic": {0: TEXT}}


def gru():
    return {
        "model": nn.GRU(4, 6, 2),
        "args": (torch.randn(7, 2, 4), torch.randn(2, 2, 6)),
        "dynamic": {"input": {0: "length", 1: "batch"}, "hx": {1: "batch"}},
    }


NAMED = [resnet, mobilenet_v3, efficientnet, convnext, vit, swin, unet, dcgan]
NAMED += [bert, gpt2, llama, t5, whisper, transformer, lstm, gru]
