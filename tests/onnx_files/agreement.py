"""Exports real architectures, and holds what is read from the file against the torch module."""

import contextlib
import io
import math
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations

from initaudit import formats
from initaudit.analysis.pipeline import analyse
from initaudit.probe.live import read_module

#: The dynamo exporter folds weights of up to 8192 elements, and leaves larger ones behind ops.
NARROW, WIDE = 32, 128


def images():
    return torch.randn(2, 3, 32, 32)


def tokens():
    return torch.randint(3, 100, (2, 6))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, attention_mask=ids > 0)[0]


def language_model(name, width, **options):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    special = {"bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    return Logits(kind(kind.config_class(vocab_size=100, **sizes, **special, **options))), tokens()


def resnet(width):
    from timm.models.resnet import Bottleneck, ResNet

    options = {
        "channels": (width // 4,) * 2 + (width // 2,) * 2,
        "cardinality": 2,
        "base_width": 32,
    }
    return ResNet(
        Bottleneck, (2, 1, 1, 1), num_classes=10, zero_init_last=False, **options
    ), images()


def mobilenet(width):
    from torchvision.models import mobilenet_v3_small

    return mobilenet_v3_small(width_mult=width / 128, num_classes=10), images()


def convnext(width):
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    blocks = [CNBlockConfig(width // 2, width, 2), CNBlockConfig(width, None, 1)]
    return ConvNeXt(blocks, num_classes=10), images()


def generator(width):
    """Transposed and weight-normed convolutions, and the rarer activations."""
    layers = [
        *(parametrizations.weight_norm(nn.Conv2d(3, width, 3, 2)), nn.Mish()),
        *(parametrizations.weight_norm(nn.Conv2d(width, width, 3, 2)), nn.LeakyReLU(0.2)),
        *(nn.ConvTranspose2d(width, width, 4, 2), nn.GroupNorm(4, width), nn.SiLU()),
        *(nn.ConvTranspose2d(width, width, 2, 2, groups=2), nn.InstanceNorm2d(width), nn.ELU()),
        *(nn.Conv2d(width, width, 3, groups=width), nn.ReLU6(), nn.Conv2d(width, 3, 1), nn.Tanh()),
    ]
    return nn.Sequential(*layers), images()


def vit(width):
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 8, 2, 4, width, 2 * width, num_classes=10), images()


def swin(width):
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], width // 2, [2, 1], [2, 4], [4, 4], num_classes=10), images()


def bert(width):
    return language_model("BertForMaskedLM", width, intermediate_size=2 * width)


def gpt2(width):
    return language_model("GPT2LMHeadModel", width)


def llama(width):
    return language_model(
        "LlamaForCausalLM", width, intermediate_size=2 * width, num_key_value_heads=2
    )


class Tagger(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(2 * width, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, ids):
        return self.head(self.gru(self.lstm(self.embed(ids))[0])[0])


def lstm(width):
    return Tagger(width), tokens()


ARCHITECTURES = (resnet, mobilenet, convnext, generator, vit, swin, bert, gpt2, llama, lstm)


def build(architecture, width):
    """With every matrix drawn anew and norms that fold to one, so values identify a layer."""
    torch.manual_seed(0)
    model, example = architecture(width)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.squeeze().ndim > 1 and "original" not in name:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_var.fill_(1 - module.eps)
    return model.eval(), example


def export(model, example, path, **options):
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), path, verbose=False, **options)
    return path


def module_fans(model, name):
    """From the module's own attributes, for the kinds of layer that have them."""
    module = (
        model.get_submodule(name.partition(".parametrizations")[0].removesuffix(".weight"))
        if name.endswith(".weight")
        else None
    )
    if isinstance(module, nn.Linear):
        return module.in_features
    if isinstance(module, (nn.Conv2d, nn.ConvTranspose2d)):
        strides = math.prod(module.stride) if module.transposed else 1
        return module.in_channels // module.groups * math.prod(module.kernel_size) // strides
    return None


def disagreements(model, example, path):
    """The number of the module's layers, and those with other fans or activations in the file."""
    exported = [layer for layer in analyse(formats.read(path)).layers if layer.role != "unused"]
    contents = [np.sort(np.abs(layer.tensor.read().ravel())) for layer in exported]
    layers = [x for x in analyse(read_module(model, (example,))).layers if x.role != "unused"]
    wrong = []
    for layer in layers:
        values = np.abs(layer.tensor.read().ravel())
        sample = np.sort(values)[-48:]

        def shared(index, sample=sample, kind=layer.kind):
            at = np.searchsorted(contents[index], sample * (1 - 1e-6)).clip(
                max=len(contents[index]) - 1
            )
            return np.isclose(contents[index][at], sample, 1e-6, 0).sum(), exported[
                index
            ].kind == kind

        best = max(range(len(exported)), key=shared)
        twin = exported[best]
        expected = (
            module_fans(model, layer.name) or layer.fan_in,
            layer.fan_out,
            layer.activation.name,
        )
        found = (twin.fan_in, twin.fan_out, twin.activation.name) if shared(best)[0] > 4 else None
        if found != expected:
            wrong.append((layer.name, expected, found))
    return len(layers), wrong
