"""Builds the files that ``speed.py`` times, once, into a folder outside the repository."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.jit._trace import trace

Maker = Callable[[Path], object]


def _mlp(depth: int, width: int, init: Callable[..., object]) -> nn.Sequential:
    layers = [nn.Linear(width, width) for _ in range(depth)]
    for layer in layers:
        init(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


def _resnet(path: Path) -> None:
    import torchvision

    torch.save(torchvision.models.resnet50().state_dict(), path)


def _gpt2(path: Path) -> None:
    import transformers

    torch.save(transformers.GPT2LMHeadModel(transformers.GPT2Config()).state_dict(), path)


def _llama(path: Path) -> None:
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=4)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path, max_shard_size="600MB")


def _download(repository: str, *files: str) -> Maker:
    def link(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        path.mkdir()
        for file in files:
            (path / Path(file).name).symlink_to(hf_hub_download(repository, file))

    return link


def _bert_onnx(path: Path) -> None:
    import transformers

    model = transformers.BertModel.from_pretrained(
        "google-bert/bert-base-uncased", attn_implementation="eager"
    )
    torch.onnx.export(
        model, (torch.ones(2, 16, dtype=torch.long),), path, external_data=False, verbose=False
    )


def _small_files(count: int) -> Maker:
    def save(path: Path) -> None:
        path.mkdir()
        for index in range(count):
            torch.save(_mlp(4, 64, nn.init.kaiming_normal_).state_dict(), path / f"{index}.pt")

    return save


def _many_tensors(count: int) -> Maker:
    def save(path: Path) -> None:
        tensors = {}
        for index in range(count // 2):
            tensors[f"experts.{index}.weight"] = torch.randn(32, 24) * 0.2
            tensors[f"experts.{index}.bias"] = torch.zeros(32)
        save_file(tensors, path)

    return save


def _mixture(experts: int, width: int, fault: float = 1.0) -> Maker:
    """Under the names of Qwen3's mixtures of experts."""

    def save(path: Path) -> None:
        shapes = {"model.embed_tokens": (1024, width), "lm_head": (1024, width)}
        gains = ["model.norm"]
        for block in (f"model.layers.{index}" for index in range(48)):
            gains += [f"{block}.input_layernorm", f"{block}.post_attention_layernorm"]
            shapes |= {f"{block}.self_attn.{x}_proj": (width, width) for x in "qkvo"}
            shapes[f"{block}.mlp.gate"] = (experts, width)
            for expert in (f"{block}.mlp.experts.{index}" for index in range(experts)):
                shapes |= {f"{expert}.{x}_proj": (width // 2, width) for x in ("gate", "up")}
                shapes[f"{expert}.down_proj"] = (width, width // 2)
        tensors = {name: 0.02 * torch.randn(shape) for name, shape in shapes.items()}
        tensors["model.layers.7.mlp.experts.77.up_proj"][0, 0] *= fault
        tensors |= {name: torch.ones(width) for name in gains}
        save_file({f"{name}.weight": x.bfloat16() for name, x in tensors.items()}, path)

    return save


def _one_tensor(rows: int) -> Maker:
    return lambda path: save_file({"fc.weight": torch.randn(rows, 8192) / 90}, path)


def _long_graph(count: int) -> Maker:
    def save(path: Path) -> None:
        make, rng = onnx.helper.make_node, np.random.default_rng(0)
        nodes, weights = [], []
        for i in range(count // 4):
            values = rng.standard_normal((16, 16), np.float32) / count**0.5 / 4
            weights.append(onnx.numpy_helper.from_array(values, f"w{i}"))
            nodes += [
                make("Tanh", [f"x{i}"], [f"a{i}"]),
                make("MatMul", [f"a{i}", f"w{i}"], [f"b{i}"]),
                make("Identity", [f"b{i}"], [f"c{i}"]),
                make("Add", [f"x{i}", f"c{i}"], [f"x{i + 1}"]),
            ]
        ends = [[onnx.helper.make_tensor_value_info(f"x{i}", 1, [2, 16])] for i in (0, count // 4)]
        onnx.save(
            onnx.helper.make_model(onnx.helper.make_graph(nodes, "long", *ends, weights)), path
        )

    return save


def _deep_xavier(path: Path) -> None:
    path.mkdir()
    save_file(_mlp(30, 4096, nn.init.xavier_normal_).state_dict(), path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"hidden_act": "relu"}))


def _every_format(depth: int, width: int) -> Maker:
    def save(path: Path) -> None:
        path.mkdir()
        model, example = _mlp(depth, width, nn.init.xavier_normal_), (torch.randn(8, width),)
        state = model.state_dict()
        torch.save(state, path / "model.pt")
        torch.save(state, path / "legacy.pth", _use_new_zipfile_serialization=False)
        torch.save(model, path / "module.pt")
        trace(model, example).save(path / "script.pt")
        save_file(state, path / "model.safetensors")
        torch.export.save(torch.export.export(model, example), path / "model.pt2")
        torch.onnx.export(model, example, path / "model.onnx", verbose=False)
        dcp.save(state, checkpoint_id=path / "distributed", no_dist=True)

    return save


MAKERS: dict[str, Maker] = {
    "tiny.pt": lambda path: torch.save(_mlp(3, 32, nn.init.xavier_normal_).state_dict(), path),
    "resnet50.pt": _resnet,
    "gpt2.pt": _gpt2,
    "gpt2-pretrained": _download("openai-community/gpt2", "model.safetensors", "config.json"),
    "bert-pretrained": _download(
        "google-bert/bert-base-uncased", "model.safetensors", "config.json"
    ),
    "bert-pretrained.onnx": _bert_onnx,
    "llama-1.1b": _llama,
    "20-files": _small_files(20),
    "200-files": _small_files(200),
    "5000-tensors.safetensors": _many_tensors(5_000),
    "50000-tensors.safetensors": _many_tensors(50_000),
    "18432-experts.safetensors": _mixture(128, 128),
    "18432-faulty.safetensors": _mixture(128, 128, torch.nan),
    "49968-experts.safetensors": _mixture(347, 64),
    "200mb-tensor.safetensors": _one_tensor(6_400),
    "2gb-tensor.safetensors": _one_tensor(64_000),
    "10000-nodes.onnx": _long_graph(10_000),
    "100000-nodes.onnx": _long_graph(100_000),
    "2gb-xavier": _deep_xavier,
    "small": _every_format(24, 64),
    "large": _every_format(24, 1536),
}


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or MAKERS:
        if not (folder / name).exists():
            torch.manual_seed(0)
            MAKERS[name](folder / name)


if __name__ == "__main__":
    import sys

    main(Path(sys.argv[1]), sys.argv[2:])
