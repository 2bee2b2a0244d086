"""Tiny instances of real architectures, each with an example input."""

import torch
from torch import nn

LANGUAGE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def images(side=32):
    return {"x": torch.randn(4, 3, side, side)}


def tokens():
    return torch.randint(50, (4, 6))


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10), images()


def mobilenet():
    from torchvision.models import mobilenet_v3_small

    return mobilenet_v3_small(width_mult=0.25, num_classes=10), images()


def vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 8, 2, 4, 32, 64, num_classes=10), images()


def swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=10), images()


def convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    blocks = [CNBlockConfig(16, 32, 2), CNBlockConfig(32, None, 2)]
    return ConvNeXt(blocks, stochastic_depth_prob=0.2, num_classes=10), images()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=16)
    return GPT2LMHeadModel(config), {"input_ids": tokens()}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**LANGUAGE)), {"input_ids": tokens()}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    inputs = {"input_ids": tokens(), "decoder_input_ids": tokens()}
    return T5ForConditionalGeneration(config), inputs


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**LANGUAGE, num_local_experts=4)
    return MixtralForCausalLM(config), {"input_ids": tokens()}


def mamba():
    from transformers import MambaConfig, MambaForCausalLM

    config = MambaConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2, use_cache=False)
    return MambaForCausalLM(config), {"input_ids": tokens()}


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), {
        "src": torch.randn(6, 4, 32)
    }


def lstm():
    return nn.LSTM(8, 16, 2, bidirectional=True, dropout=0.1), {"input": torch.randn(6, 4, 8)}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        for _ in range(3 if x.abs().sum() > 0 else 1):
            x = torch.relu(self.shared(x))
        return self.head(x)


def branching():
    return Branching(), {"x": torch.randn(8, 16)}


BUILDERS = (
    resnet,
    mobilenet,
    vit,
    swin,
    convnext,
    gpt2,
    llama,
    t5,
    mixtral,
    mamba,
    encoder,
    lstm,
    branching,
)
ZOO = {builder.__name__: builder for builder in BUILDERS}


def build(name):
    torch.manual_seed(0)
    return ZOO[name]()
