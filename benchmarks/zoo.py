"""Audits the models of four libraries as their authors initialize them, live and as state dicts.

python -m benchmarks.zoo [transformers] [timm] [diffusers] [graphs]

``zoo.toml`` lists the real bugs, each with the line that shows it. Any other is a false alarm.
"""

import contextlib
import logging
import sys
import tomllib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import initaudit

Sample = tuple[str, nn.Module, Any]

MOST_PARAMETERS = 45e6
LIMITS = {
    256: "hidden_size d_model n_embd",
    512: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
    128: "moe_intermediate_size shared_expert_intermediate_size",
    1024: "vocab_size vocab_size_per_layer_input",
    64: "head_dim",
    8: "num_local_experts num_experts n_routed_experts",
    6: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads"
    " encoder_attention_heads decoder_attention_heads",
    2: "num_experts_per_tok",
    1: "n_group topk_group",
}
SMALLEST_FIRST = [
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "tiny",
    "_t",
    "xs",
    "small",
    "_s",
    "18",
    "26",
    "b0",
    "050",
    "a0",
    "base",
]


def size(build: Callable[[], nn.Module]) -> float:
    with contextlib.suppress(Exception), torch.device("meta"):
        return sum(parameter.numel() for parameter in build().parameters())
    return float("inf")


def small_config(name: str) -> Any:
    from transformers import AutoConfig

    full = {k: v for k, v in AutoConfig.for_model(name).to_dict().items() if isinstance(v, int)}
    small = {
        k: most for most, keys in LIMITS.items() for k in keys.split() if full.get(k, 0) > most
    }
    small |= {key: 1 for key, value in full.items() if key.endswith("token_id") and value >= 1024}
    return AutoConfig.for_model(
        name, **small | ({"use_cache": False} if "use_cache" in full else {})
    )


def example(model: Any) -> dict[str, torch.Tensor]:
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        tokens = torch.randint(3, min(500, getattr(config, "vocab_size", 500)), (2, 32))
        decodes = getattr(config, "is_encoder_decoder", False)
        return {kind: tokens} | ({"decoder_input_ids": tokens} if decodes else {})
    if kind == "input_values":
        return {kind: torch.randn(2, 4000)}
    side = getattr(config, "image_size", 224)
    sides = (side, side) if isinstance(side, int) else side
    if kind != "pixel_values" or sides[0] > 400:
        raise ValueError("no small input")
    return {kind: torch.randn(2, getattr(config, "num_channels", 3), *sides)}


def transformers_models() -> Iterator[Sample]:
    """Those that can be made small, and then run on a plain input."""
    from transformers import AutoModel, AutoModelForCausalLM
    from transformers.models.auto import modeling_auto

    language = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for name in sorted({*modeling_auto.MODEL_MAPPING_NAMES, *language}):
        auto = AutoModelForCausalLM if name in language else AutoModel
        torch.manual_seed(0)
        try:
            config = small_config(name)
            if "timm" in name or size(partial(auto.from_config, config)) > MOST_PARAMETERS:
                continue
            model = auto.from_config(config)
            inputs = example(model)
            with torch.no_grad():
                model.eval()(**inputs)
        except Exception:
            continue
        yield name, model.train(), inputs


def timm_models() -> Iterator[Sample]:
    """A small member of each family."""
    import timm

    def smallness(name: str) -> int:
        return next((i for i, hint in enumerate(SMALLEST_FIRST) if hint in name), 99)

    for family in sorted(timm.list_modules()):
        names = sorted(timm.list_models(module=family), key=smallness)[:3]
        count, name = min((size(lambda n=n: timm.create_model(n)), n) for n in names)
        if count < MOST_PARAMETERS:
            torch.manual_seed(0)
            model = timm.create_model(name)
            yield name, model, (torch.randn(2, *model.pretrained_cfg["input_size"]),)


def diffusers_models() -> Iterator[Sample]:
    import diffusers

    blocks = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32}
    down = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    up = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
    small = {"num_layers": 4, "num_attention_heads": 4, "attention_head_dim": 32}
    text = {"joint_attention_dim": 64, "pooled_projection_dim": 64}
    image = torch.randn(2, 3, 32, 32)
    control = torch.randn(2, 4, 8, 8), 9, torch.randn(2, 8, 32), torch.randn(2, 3, 64, 64)
    for name, settings, inputs in (
        ("UNet2DModel", {"block_out_channels": (32, 64, 64, 64)}, None),
        ("UNet2DConditionModel", blocks | down | up, None),
        ("ControlNetModel", blocks | down, control),
        ("AutoencoderKL", {}, (image,)),
        ("VQModel", {}, (image,)),
        ("AutoencoderTiny", {}, (image,)),
        ("DiTTransformer2DModel", small, None),
        ("PixArtTransformer2DModel", small | {"sample_size": 16, "cross_attention_dim": 128}, None),
        ("SD3Transformer2DModel", small | text | {"caption_projection_dim": 128}, None),
        (
            "FluxTransformer2DModel",
            small | text | {"num_single_layers": 4, "axes_dims_rope": (8, 12, 12)},
            None,
        ),
    ):
        torch.manual_seed(0)
        yield name, getattr(diffusers, name)(**settings), inputs


def graph_models() -> Iterator[Sample]:
    from torch_geometric import nn as graphs

    torch.manual_seed(0)
    inputs = torch.randn(200, 32), torch.randint(200, (2, 800))
    for name in ("GCN", "GraphSAGE", "GIN", "GAT", "EdgeCNN"):
        yield name, getattr(graphs, name)(32, 64, 4, 7), inputs
    for name in ("TransformerConv", "GATv2Conv", "GraphConv", "ResGatedGraphConv", "TAGConv"):
        layers = [(getattr(graphs, name)(32, 32), "x, edges -> x") for _ in range(3)]
        parts = [part for layer in layers for part in (layer, nn.ReLU())]
        yield name, graphs.Sequential("x, edges", [*parts, nn.Linear(32, 7)]), inputs


LIBRARIES = {
    "transformers": transformers_models,
    "timm": timm_models,
    "diffusers": diffusers_models,
    "graphs": graph_models,
}


def main(*libraries: str) -> None:
    real, counts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text()), Counter[str]()
    for name, model, inputs in (one for key in libraries or LIBRARIES for one in LIBRARIES[key]()):
        counts["models"] += 1
        for route, subject in (("live", (model, inputs)), ("state dict", (model.state_dict(),))):
            found = [one for one in initaudit.audit(*subject).findings if one.severity != "note"]
            known = {
                rule for bug in real.values() if name in bug["models"] for rule in bug["rules"]
            }
            false = [f"{one.severity} {one.rule}" for one in found if one.rule not in known]
            counts[f"{route}, false alarms" if false else f"{route}, real bugs"] += bool(found)
            if false:
                print(name, route, *false, sep=", ", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    main(*sys.argv[1:])
