"""Stock models as their authors initialize them: small variants, at their real depth."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
    mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnet50
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vgg16 vit_b_32"""
TIMM = """beit_base_patch16_224 cait_xxs24_224 convmixer_768_32 convnext_atto convnextv2_atto
    cspdarknet53 deit_tiny_patch16_224 dla34 efficientnet_lite0 eva02_tiny_patch14_224
    ghostnet_050 gmlp_ti16_224 mixer_s32_224 mobilenetv3_small_050 mobilevit_xxs nf_resnet26
    poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 resmlp_12_224 resnet26d resnetv2_50 rexnet_100
    seresnet18 swin_tiny_patch4_window7_224 vit_tiny_patch16_224 xception41"""
#: The others take any size, and run faster on a small one.
FULL_SIZE = ("224", "vit_b", "alexnet")

_ENCODER = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "num_hidden_layers": 16, "head_dim": 64}
_PAIR = {"d_model": 256, "encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024}
_PAIR |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
_GPT = {"n_embd": 256, "n_head": 4, "n_layer": 12}
VOCABULARY = 4096
#: By class: what makes it narrow. Depth stays the default, or that of a small released size.
TRANSFORMERS: dict[str, dict[str, Any]] = {
    "AlbertForMaskedLM": _ENCODER,
    "BartForConditionalGeneration": _PAIR,
    "BertForMaskedLM": _ENCODER,
    "BloomForCausalLM": {"hidden_size": 256, "n_head": 4, "n_layer": 24},
    "CLIPTextModel": _ENCODER,
    "DebertaV2Model": _ENCODER,
    "DistilBertForSequenceClassification": {"dim": 256, "n_heads": 4, "hidden_dim": 1024},
    "ElectraForPreTraining": {},
    "FalconForCausalLM": {"hidden_size": 256, "num_attention_heads": 4},
    "GPT2LMHeadModel": _GPT,
    "GPTJForCausalLM": _GPT | {"rotary_dim": 32},
    "GPTNeoXForCausalLM": _ENCODER | {"num_hidden_layers": 12},
    "Gemma2ForCausalLM": _DECODER | {"query_pre_attn_scalar": 64},
    "LlamaForCausalLM": _DECODER,
    "MambaForCausalLM": {"hidden_size": 256, "num_hidden_layers": 24},
    "MixtralForCausalLM": _DECODER | {"intermediate_size": 256, "num_local_experts": 4},
    "OPTForCausalLM": _ENCODER | {"ffn_dim": 1024, "word_embed_proj_dim": 256},
    "Phi3ForCausalLM": _DECODER | {"pad_token_id": 0},
    "Qwen3ForCausalLM": _DECODER,
    "RobertaForSequenceClassification": _ENCODER,
    "T5ForConditionalGeneration": {"d_model": 256, "d_ff": 1024, "num_heads": 4},
    "ViTForImageClassification": _ENCODER | {"image_size": 64},
    "Wav2Vec2ForCTC": _ENCODER | {"conv_dim": (128,) * 7},
    "WhisperForConditionalGeneration": _PAIR | {"max_source_positions": 50, "pad_token_id": 0},
}

NAMES = [
    *(f"torchvision/{name}" for name in TORCHVISION.split()),
    *(f"timm/{name}" for name in TIMM.split()),
    *(f"transformers/{name}" for name in TRANSFORMERS),
]


def _transformer(name: str, batch: int) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=VOCABULARY, **TRANSFORMERS[name]))
    tokens = torch.randint(4, VOCABULARY, (batch, 32))
    shapes = {"pixel_values": (3, 64, 64), "input_values": (8000,), "input_features": (80, 100)}
    main = model.main_input_name
    inputs = {main: torch.randn(batch, *shapes[main]) if main in shapes else tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens.flip(1)
    return model, inputs


def build(name: str, batch: int = 4) -> tuple[nn.Module, Any]:
    """The seeded model and example inputs for it."""
    library, _, variant = name.partition("/")
    torch.manual_seed(0)
    if library == "transformers":
        return _transformer(variant, batch)
    if library == "timm":
        import timm

        model = timm.create_model(variant)
    else:
        import torchvision

        model = torchvision.models.get_model(variant)
    size = 224 if any(part in variant for part in FULL_SIZE) else 96
    return model, (torch.randn(batch, 3, size, size),)
