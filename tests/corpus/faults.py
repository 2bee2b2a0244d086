"""Small models with known initialization faults, and look-alikes that are fine.

Every model takes one tensor and returns one tensor::

    case = CASES["cloned_encoder_layers"]
    case.build()(case.example())  # with the fault
    case.build(fixed=True)(case.example())  # the repaired twin

A fault and its twin differ in exactly the ``state_dict`` entries that match
``case.culprits``. Deliberate cases have no culprits and ignore ``fixed``.
Building depends only on ``seed`` and leaves the global random state alone.

The models imitate the mechanism of the report named in ``case.source``, not its
architecture. "Pretrained" weights and uninitialised memory are both simulated.
"""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH = 128
HEADS = 8
HIDDEN = 256
DEPTH = 4
VOCAB = 512
LENGTH = 16
CLASSES = 10
BASE_STD = 0.02


class Builder(Protocol):
    """Builds a case's model, or its repaired twin."""

    def __call__(self, fixed: bool = False, seed: int = 0) -> nn.Module: ...


@dataclass(frozen=True)
class Case:
    """A model, an input for it, and the verdict a correct linter should reach."""

    build: Builder
    example: Callable[[], Tensor]
    faulty: bool
    culprits: list[str]
    kind: str
    source: str


CASES: dict[str, Case] = {}

#: Faults whose weights could also be somebody's legitimate choice. Without knowing
#: the author's intent they justify a note at most, so a miss is forgivable.
NEEDS_INTENT = frozenset(
    {
        "adapter_fan_from_shard",
        "biases_all_ones",
        "layerscale_reset_to_ones",
        "padding_row_overwritten",
        "prior_bias_missing",
        "residual_scale_missing",
    }
)


# Registration

_FaultRecipe = Callable[[bool], nn.Module]
_PlainRecipe = Callable[[], nn.Module]


def _seeded(recipe: _FaultRecipe) -> Builder:
    def build(fixed: bool = False, seed: int = 0) -> nn.Module:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            return recipe(fixed)

    return build


def _fault(
    kind: str, source: str, example: Callable[[], Tensor], *culprits: str, cases=CASES
) -> Callable[[_FaultRecipe], _FaultRecipe]:
    def register(recipe: _FaultRecipe) -> _FaultRecipe:
        build = _seeded(recipe)
        cases[recipe.__name__] = Case(build, example, True, [*culprits], kind, source)
        return recipe

    return register


def _deliberate(
    kind: str, source: str, example: Callable[[], Tensor]
) -> Callable[[_PlainRecipe], _PlainRecipe]:
    def register(recipe: _PlainRecipe) -> _PlainRecipe:
        build = _seeded(lambda _fixed: recipe())
        CASES[recipe.__name__] = Case(build, example, False, [], kind, source)
        return recipe

    return register


# Example inputs


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(1234)


def _tokens() -> Tensor:
    return torch.randint(VOCAB, (8, LENGTH), generator=_generator())


def _vectors() -> Tensor:
    return torch.randn(64, WIDTH, generator=_generator())


def _sequences() -> Tensor:
    return torch.randn(8, LENGTH, WIDTH, generator=_generator())


def _images() -> Tensor:
    return torch.randn(8, 3, 16, 16, generator=_generator())


def _coordinates() -> Tensor:
    return 2 * torch.rand(256, 2, generator=_generator()) - 1


# Ways to fill tensors


def _select(model: nn.Module, *patterns: str) -> Iterator[Tensor]:
    """Yield the model's own tensors whose keys match, for editing in place."""
    for key, tensor in model.state_dict().items():
        if any(fnmatchcase(key, pattern) for pattern in patterns):
            yield tensor


def _fill_garbage(tensor: Tensor) -> None:
    """Imitate recycled memory: runs of zeros, small integers and arbitrary bits.

    Read as float32, the small integers are denormals and the arbitrary bits span
    every exponent, with the odd NaN.
    """
    count = tensor.numel()
    run = max(count // 24, 1)
    region = torch.arange(count) // run % 3
    bits = torch.randint(-(2**31), 2**31, (count,)).to(torch.int32)
    bits = torch.where(region == 0, 0, bits)
    bits = torch.where(region == 1, bits & 0xFFFF, bits)
    tensor.copy_(bits.view(torch.float32).reshape(tensor.shape))


def _fill_stale(tensor: Tensor) -> None:
    """Imitate memory that last held other tensors: finite, with a patchy scale."""
    scales = (0.0, 1.0, 1e-4, 0.0, 6.0, 0.02, 1.0)
    for piece, scale in zip(tensor.view(-1).chunk(len(scales)), scales, strict=True):
        piece.copy_(scale * torch.randn_like(piece))


def _age(model: nn.Module) -> None:
    """Make fresh weights look trained: decaying spectra, uneven rows and gains."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
            continue
        matrix = parameter.view(len(parameter), -1)
        rank = min(matrix.shape)
        decay = torch.arange(1, rank + 1) ** -0.6
        left = torch.randn(matrix.shape[0], rank) * decay
        learned = left @ torch.randn(rank, matrix.shape[1])
        aged = matrix / matrix.std() + learned / learned.std()
        aged *= torch.exp(0.25 * torch.randn(len(matrix), 1))
        matrix.copy_(aged * matrix.std() / aged.std())


def _linear(fan_in: int, fan_out: int, std: float, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(fan_in, fan_out, bias=bias)
    layer.weight.normal_(std=std)
    if bias:
        layer.bias.zero_()
    return layer


def _conv(
    inputs: int,
    outputs: int,
    size: int = 3,
    *,
    gain: float = math.sqrt(2),
    groups: int = 1,
    bias: bool = True,
) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=bias)
    layer.weight.normal_(std=gain / math.sqrt(layer.weight[0].numel()))
    if layer.bias is not None:
        layer.bias.zero_()
    return layer


def _embedding(rows: int, std: float, padding_idx: int | None = None) -> nn.Embedding:
    table = nn.Embedding(rows, WIDTH, padding_idx=padding_idx)
    table.weight.normal_(std=std)
    if padding_idx is not None:
        table.weight[padding_idx] = 0
    return table


# Architectures, each with a sound initialization


def _chain(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _relu_mlp(depth: int = 4) -> nn.Sequential:
    body = nn.Sequential()
    for _ in range(depth):
        body.extend([_linear(WIDTH, WIDTH, math.sqrt(2 / WIDTH)), nn.ReLU()])
    return _chain(body=body, head=_linear(WIDTH, CLASSES, WIDTH**-0.5))


def _conv_stack(depth: int, *, norm: bool = False) -> nn.Sequential:
    body = nn.Sequential()
    for index in range(depth):
        body.append(_conv(32 if index else 3, 32, bias=not norm))
        if norm:
            body.append(nn.BatchNorm2d(32))
        body.append(nn.ReLU())
    return body


def _image_classifier(body: nn.Module, channels: int = 32) -> nn.Sequential:
    return _chain(
        body=body,
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        head=_linear(channels, CLASSES, channels**-0.5),
    )


class Residual(nn.Module):
    """Adds a branch to its input, optionally through a per-channel scale."""

    def __init__(self, branch: nn.Module, scale: float | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.gamma = None
        if scale is not None:
            self.gamma = nn.Parameter(torch.full((WIDTH,), scale))

    def forward(self, x: Tensor) -> Tensor:
        update = self.branch(x)
        return x + (update if self.gamma is None else self.gamma * update)


class RMSNorm(nn.Module):
    """Root-mean-square norm whose gain is ``offset + weight``, starting at one."""

    def __init__(self, offset: float = 0.0) -> None:
        super().__init__()
        self.offset = offset
        self.weight = nn.Parameter(torch.full((WIDTH,), 1.0 - offset))

    def forward(self, x: Tensor) -> Tensor:
        gain = self.offset + self.weight if self.offset else self.weight
        return gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class Rotary(nn.Module):
    """Rotary positions. The buffer is persistent so that checkpoints show it."""

    inv_freq: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 1e4 ** -(torch.arange(0, size, 2) / size))

    def forward(self, x: Tensor) -> Tensor:
        angle = torch.arange(x.shape[-2], device=x.device)[:, None] * self.inv_freq
        cos, sin = angle.cos(), angle.sin()
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Attention(nn.Module):
    """Causal self-attention with separate projections."""

    def __init__(self, out_std: float, logit_scale: float, rotary: bool) -> None:
        super().__init__()
        self.logit_scale = logit_scale
        self.q_proj = _linear(WIDTH, WIDTH, BASE_STD, bias=False)
        self.k_proj = _linear(WIDTH, WIDTH, BASE_STD, bias=False)
        self.v_proj = _linear(WIDTH, WIDTH, BASE_STD, bias=False)
        self.o_proj = _linear(WIDTH, WIDTH, out_std, bias=False)
        self.rotary = Rotary(WIDTH // HEADS) if rotary else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(
            self.rotary(q), self.rotary(k), v, is_causal=True, scale=self.logit_scale
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    """SwiGLU feed-forward layer."""

    def __init__(self, out_std: float) -> None:
        super().__init__()
        self.gate_proj = _linear(WIDTH, HIDDEN, BASE_STD, bias=False)
        self.up_proj = _linear(WIDTH, HIDDEN, BASE_STD, bias=False)
        self.down_proj = _linear(HIDDEN, WIDTH, out_std, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Mixture(nn.Module):
    """Top-2 mixture of experts, evaluated densely to keep shapes static."""

    def __init__(self, experts: list[nn.Module]) -> None:
        super().__init__()
        self.router = _linear(WIDTH, len(experts), BASE_STD, bias=False)
        self.experts = nn.ModuleList(experts)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        shares = scores * (scores >= scores.topk(2).values[..., -1:])
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        return (outputs * shares.unsqueeze(-2)).sum(-1)


class Block(nn.Module):
    """Pre-norm transformer block."""

    def __init__(self, attn: nn.Module, mlp: nn.Module, norm_offset: float) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(norm_offset)
        self.attn = attn
        self.mlp_norm = RMSNorm(norm_offset)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    """Decoder with N(0, 0.02) weights and depth-scaled residual projections."""

    def __init__(
        self,
        depth: int = DEPTH,
        *,
        experts: int = 0,
        logit_scale: float = (WIDTH // HEADS) ** -0.5,
        norm_offset: float = 0.0,
        padding_idx: int | None = None,
        rotary: bool = False,
        tied: bool = False,
    ) -> None:
        super().__init__()
        out_std = BASE_STD / math.sqrt(2 * depth)
        self.embed_tokens = _embedding(VOCAB, BASE_STD, padding_idx)
        self.embed_positions = None if rotary else _embedding(64, BASE_STD)
        self.layers = nn.Sequential()
        for _ in range(depth):
            mlp: nn.Module = GatedMLP(out_std)
            if experts:
                mlp = Mixture([GatedMLP(out_std) for _ in range(experts)])
            attn = Attention(out_std, logit_scale, rotary)
            self.layers.append(Block(attn, mlp, norm_offset))
        self.norm = RMSNorm(norm_offset)
        self.lm_head = _linear(WIDTH, VOCAB, BASE_STD, bias=False)
        if tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        if self.embed_positions is not None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
            x = x + self.embed_positions(positions)
        return self.lm_head(self.norm(self.layers(x)))


class SinusoidalEmbedding(nn.Module):
    """Token vectors times sqrt(width), plus a frozen table of sines and cosines."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = _embedding(VOCAB, WIDTH**-0.5)
        rates = 1e4 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        angle = torch.arange(256)[:, None] * rates
        table = torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(1)
        self.positions = nn.Embedding.from_pretrained(table, freeze=True)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.tokens(tokens) * math.sqrt(WIDTH) + positions


def _encoder(depth: int = DEPTH) -> nn.TransformerEncoder:
    """The stock encoder, with every layer drawn afresh after the cloning."""
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    for key, parameter in encoder.named_parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
        elif key.endswith("bias"):
            parameter.zero_()
    return encoder


def _sinusoidal_encoder() -> nn.Sequential:
    head = _linear(WIDTH, VOCAB, WIDTH**-0.5)
    return _chain(embed=SinusoidalEmbedding(), encoder=_encoder(2), head=head)


class LowRankAdapter(nn.Module):
    """LoRA around a frozen layer: a random down-projection, a zero up-projection."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base_layer = base.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.xavier_normal_(self.lora_A.weight)
        self.lora_B.weight.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


def _pretrained_language_model(depth: int = 2) -> LanguageModel:
    model = LanguageModel(depth)
    _age(model)
    return model


def _adapted_language_model() -> LanguageModel:
    model = _pretrained_language_model().requires_grad_(False)
    for attn in [m for m in model.modules() if isinstance(m, Attention)]:
        for name in ("q_proj", "v_proj", "o_proj"):
            setattr(attn, name, LowRankAdapter(getattr(attn, name)))
    return model


class SelectiveScan(nn.Module):
    """Mamba-style mixer with step sizes spread between 0.001 and 0.1."""

    def __init__(self, state: int = 8, rank: int = 8) -> None:
        super().__init__()
        self.sizes = [rank, state, state]
        self.in_proj = _linear(WIDTH, 2 * WIDTH, WIDTH**-0.5, bias=False)
        self.x_proj = _linear(WIDTH, sum(self.sizes), WIDTH**-0.5, bias=False)
        self.dt_proj = _linear(rank, WIDTH, (3 * rank) ** -0.5)
        step = torch.empty(WIDTH).uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.dt_proj.bias.copy_(step.expm1().log())
        self.A_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(WIDTH, 1))
        self.D = nn.Parameter(torch.ones(WIDTH))
        self.out_proj = _linear(WIDTH, WIDTH, WIDTH**-0.5, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        signal, gate = self.in_proj(x).chunk(2, dim=-1)
        signal = F.silu(signal)
        low, write, read = self.x_proj(signal).split(self.sizes, dim=-1)
        step = F.softplus(self.dt_proj(low)).unsqueeze(-1)
        keep = torch.exp(-step * self.A_log.exp())
        inflow = step * signal.unsqueeze(-1) * write.unsqueeze(-2)
        state = torch.zeros_like(inflow[:, 0])
        outputs = []
        for t in range(x.shape[1]):
            state = keep[:, t] * state + inflow[:, t]
            outputs.append((state * read[:, t, None]).sum(-1))
        mixed = torch.stack(outputs, dim=1) + self.D * signal
        return self.out_proj(mixed * F.silu(gate))


def _state_space_model() -> nn.Sequential:
    blocks = [Residual(_chain(norm=RMSNorm(), mixer=SelectiveScan())) for _ in range(2)]
    head = _linear(WIDTH, CLASSES, WIDTH**-0.5)
    return _chain(layers=nn.Sequential(*blocks), norm=RMSNorm(), head=head)


class Recurrent(nn.Module):
    """Classifier on the last state of a plain tanh RNN or a three-layer LSTM."""

    def __init__(self, *, gated: bool) -> None:
        super().__init__()
        self.rnn: nn.Module = nn.RNN(WIDTH, WIDTH, batch_first=True)
        if gated:
            self.rnn = nn.LSTM(WIDTH, WIDTH, num_layers=3, batch_first=True)
        for key, parameter in self.rnn.named_parameters():
            if key.startswith("weight"):
                parameter.normal_(std=WIDTH**-0.5)
                continue
            parameter.zero_()
            if gated and key.startswith("bias_hh"):
                parameter[WIDTH : 2 * WIDTH] = 1
        self.head = _linear(WIDTH, CLASSES, WIDTH**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


def _dense_detector() -> nn.Sequential:
    """Per-pixel sigmoid classifier that starts out predicting 1% foreground."""
    logits = nn.Conv2d(32, 72, 3, padding=1)
    nn.init.normal_(logits.weight, std=0.01)
    assert logits.bias is not None
    logits.bias.fill_(math.log(0.01 / 0.99))
    return _chain(tower=_conv_stack(3), cls_logits=logits, sigmoid=nn.Sigmoid())


def _layerscale_model() -> nn.Sequential:
    blocks = nn.Sequential()
    for _ in range(6):
        branch = _chain(
            norm=nn.LayerNorm(WIDTH),
            fc1=_linear(WIDTH, HIDDEN, BASE_STD),
            act=nn.GELU(),
            fc2=_linear(HIDDEN, WIDTH, BASE_STD),
        )
        blocks.append(Residual(branch, scale=1e-6))
    head = _linear(WIDTH, CLASSES, BASE_STD)
    return _chain(blocks=blocks, norm=nn.LayerNorm(WIDTH), head=head)


# Faults: memory that was never written


@_fault("uninitialised", "huggingface/transformers#46002", _vectors, "head.weight")
def uninitialised_head(fixed: bool) -> nn.Module:
    """A head missing from the checkpoint is allocated but never filled."""
    model = _relu_mlp()
    _age(model.get_submodule("body"))
    if not fixed:
        _fill_garbage(model.get_parameter("head.weight"))
    return model


@_fault("uninitialised", "laekov/fastmoe#52", _tokens, "*.experts.*")
def stale_expert_weights(fixed: bool) -> nn.Module:
    """Experts keep leftover data. All of it is finite, so a NaN check passes."""
    model = LanguageModel(2, experts=4)
    if not fixed:
        for weight in _select(model, "*.experts.*"):
            _fill_stale(weight)
    return model


@_fault("uninitialised", "ByteDance-Seed/VeOmni#118", _tokens, "*")
def weights_never_loaded(fixed: bool) -> nn.Module:
    """The whole model sits on fresh zero pages: flat logits, no gradient."""
    model = LanguageModel(2)
    if not fixed:
        for tensor in _select(model, "*"):
            tensor.zero_()
    return model


# Faults: an init that was skipped, or overwritten by a later one


@_fault(
    "init_skipped",
    "huggingface/transformers#47458",
    _tokens,
    "*.o_proj.weight",
    "*.down_proj.weight",
)
def residual_scale_missing(fixed: bool) -> nn.Module:
    """The name test that should shrink residual projections never matches."""
    model = LanguageModel(12)
    if not fixed:
        for weight in _select(model, "*.o_proj.weight", "*.down_proj.weight"):
            weight.mul_(math.sqrt(2 * 12))
    return model


@_fault("init_skipped", "karpathy/llama2.c#579", _tokens, "*.up_proj.weight", "*.down_proj.weight")
def residual_scale_on_wrong_matrix(fixed: bool) -> nn.Module:
    """The depth factor lands on the MLP's input matrix instead of its output."""
    model = LanguageModel(8)
    if not fixed:
        for weight in _select(model, "*.up_proj.weight"):
            weight.div_(math.sqrt(2 * 8))
        for weight in _select(model, "*.down_proj.weight"):
            weight.mul_(math.sqrt(2 * 8))
    return model


@_fault("init_skipped", "google-research/flood-forecasting#289", _sequences, "rnn.bias_hh_l[12]")
def forget_bias_on_first_layer_only(fixed: bool) -> nn.Module:
    """Only layer 0 of a stacked LSTM gets its forget-gate bias."""
    model = Recurrent(gated=True)
    if not fixed:
        for bias in _select(model, "rnn.bias_hh_l[12]"):
            bias.zero_()
    return model


@_fault("init_skipped", "kuangliu/pytorch-retinanet#10", _images, "cls_logits.bias")
def prior_bias_missing(fixed: bool) -> nn.Module:
    """A dense detector starts by calling half of all anchors foreground."""
    model = _dense_detector()
    if not fixed:
        model.get_parameter("cls_logits.bias").zero_()
    return model


@_fault("init_overwritten", "athms/mad-lab#3", _sequences, "*.dt_proj.bias")
def step_size_bias_zeroed(fixed: bool) -> nn.Module:
    """A blanket "zero every bias" pass wipes the state-space step sizes."""
    model = _state_space_model()
    if not fixed:
        for bias in _select(model, "*.dt_proj.bias"):
            bias.zero_()
    return model


@_fault("init_overwritten", "huggingface/pytorch-image-models#2605", _sequences, "*.gamma")
def layerscale_reset_to_ones(fixed: bool) -> nn.Module:
    """Resetting the parameters replaces the tiny branch scale with one."""
    model = _layerscale_model()
    if not fixed:
        for gamma in _select(model, "*.gamma"):
            gamma.fill_(1)
    return model


@_fault("init_overwritten", "ImCharlesY/AdaInt#12", _images, "body.[0369].weight")
def pretrained_backbone_reinitialised(fixed: bool) -> nn.Module:
    """Fresh random kernels sit between norm layers that have clearly been trained."""
    body = _conv_stack(4, norm=True)
    _age(body)
    for _ in range(30):
        body(torch.randn(4, 3, 8, 8))
    model = _image_classifier(body)
    if not fixed:
        for kernel in _select(model, "body.[0369].weight"):
            nn.init.kaiming_normal_(kernel)
    return model


@_fault("init_overwritten", "pytorch/pytorch#6411", _tokens, "embed_tokens.weight")
def padding_row_overwritten(fixed: bool) -> nn.Module:
    """A custom init refills the padding row, which no gradient will ever correct."""
    model = LanguageModel(2, padding_idx=0)
    if not fixed:
        model.embed_tokens.weight[0].normal_(std=BASE_STD)
    return model


# Faults: copies where independent draws were meant


@_fault(
    "duplicate",
    "pytorch/pytorch#86274",
    _sequences,
    "layers.[123].self_attn.*weight",
    "layers.[123].linear?.weight",
)
def cloned_encoder_layers(fixed: bool) -> nn.Module:
    """Every layer is a deep copy of layer 0."""
    model = _encoder()
    if not fixed:
        for layer in model.layers[1:]:
            layer.load_state_dict(model.layers[0].state_dict())
    return model


@_fault("duplicate", "modelscope/ms-swift#7944", _tokens, "*_proj.weight")
def same_seed_on_every_shard(fixed: bool) -> nn.Module:
    """Four tensor-parallel ranks draw the same block, so units come in fours."""
    model = LanguageModel()
    if not fixed:
        for weight in _select(model, "*.[qkv]_proj.*", "*.gate_proj.*", "*.up_proj.*"):
            weight.copy_(weight.chunk(4, dim=0)[0].repeat(4, 1))
        for weight in _select(model, "*.o_proj.*", "*.down_proj.*"):
            weight.copy_(weight.chunk(4, dim=1)[0].repeat(1, 4))
    return model


# Faults: the wrong scale


@_fault("embedding_scale", "NX-AI/xlstm#83", _tokens, "embed_tokens.weight", "lm_head.weight")
def tied_embedding_with_unit_std(fixed: bool) -> nn.Module:
    """The shared matrix keeps the N(0, 1) default, giving enormous logits."""
    model = LanguageModel(tied=True)
    if not fixed:
        model.embed_tokens.weight.normal_()
    return model


@_fault("embedding_scale", "speechbrain/speechbrain#926", _tokens, "embed.tokens.weight")
def embedding_scaled_twice(fixed: bool) -> nn.Module:
    """An N(0, 1) table is multiplied by sqrt(width) again in the forward pass."""
    model = _sinusoidal_encoder()
    if not fixed:
        model.get_parameter("embed.tokens.weight").normal_()
    return model


@_fault("wrong_fan", "clankur/einygpt#3", _tokens, "*.[qkv]_proj.weight")
def qkv_fan_from_head_size(fixed: bool) -> nn.Module:
    """Q, K and V are scaled by head size instead of width; softmax saturates."""
    model = LanguageModel()
    for weight in _select(model, "*.[qkv]_proj.weight"):
        weight.normal_(std=(WIDTH if fixed else WIDTH // HEADS) ** -0.5)
    return model


@_fault("wrong_fan", "huggingface/pytorch-image-models#84", _images, "*.depthwise.weight")
def depthwise_fan_ignores_groups(fixed: bool) -> nn.Module:
    """Fan-out counts every channel, so kernels are sqrt(channels) too small."""
    body = nn.Sequential(_conv(3, 64), nn.ReLU())
    for _ in range(4):
        block = _chain(
            depthwise=_conv(64, 64, groups=64, gain=1, bias=False),
            pointwise=_conv(64, 64, 1),
            act=nn.ReLU(),
        )
        body.append(block)
    model = _image_classifier(body, 64)
    if not fixed:
        for kernel in _select(model, "*.depthwise.weight"):
            nn.init.kaiming_normal_(kernel, mode="fan_out", nonlinearity="linear")
    return model


@_fault("wrong_fan", "NVIDIA-NeMo/Megatron-Bridge#5840", _tokens, "*.o_proj.lora_A.weight")
def adapter_fan_from_shard(fixed: bool) -> nn.Module:
    """Xavier runs on each of eight input shards, inflating row-parallel adapters."""
    model = _adapted_language_model()
    if not fixed:
        for weight in _select(model, "*.o_proj.lora_A.weight"):
            for shard in weight.chunk(8, dim=1):
                nn.init.xavier_normal_(shard)
    return model


@_fault("wrong_scheme", "pytorch/pytorch#15314", _images, "body.*")
def default_init_in_deep_relu_net(fixed: bool) -> nn.Module:
    """Stock layers keep a sixth of the signal power each, until biases dominate."""
    model = _image_classifier(_conv_stack(12))
    if not fixed:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.reset_parameters()
    return model


@_fault("wrong_scheme", "facebookarchive/fbcunn#75", _images, "body.*.weight")
def xavier_in_deep_relu_net(fixed: bool) -> nn.Module:
    """Without the ReLU gain, each of 16 unnormalised layers halves the power."""
    model = _image_classifier(_conv_stack(16))
    if not fixed:
        for kernel in _select(model, "body.*.weight"):
            nn.init.xavier_normal_(kernel)
    return model


# Faults: the wrong distribution


@_fault("outliers", "pytorch/torchtitan#2269", _tokens, "*_proj.weight")
def truncated_normal_outliers(fixed: bool) -> nn.Module:
    """Low-precision sampling pins 0.4% of the entries to the absolute bound of -2."""
    model = LanguageModel().to(torch.bfloat16).float()
    if not fixed:
        for weight in _select(model, "*_proj.weight"):
            weight[torch.rand_like(weight) < 1 / 256] = -2
    return model


@_fault("wrong_distribution", "d2l-ai/d2l-en#2125", _sequences, "rnn.weight_hh_l0")
def uniform_instead_of_normal(fixed: bool) -> nn.Module:
    """``rand`` for ``randn``: all weights positive, one dominant direction."""
    model = Recurrent(gated=False)
    if not fixed:
        weight = model.get_parameter("rnn.weight_hh_l0")
        weight.copy_(torch.rand_like(weight) * WIDTH**-0.5)
    return model


@_fault("bias", "BVLC/caffe#3668", _images, "body.*.bias")
def biases_all_ones(fixed: bool) -> nn.Module:
    """Large positive biases bury the input under a constant."""
    model = _image_classifier(_conv_stack(6))
    if not fixed:
        for bias in _select(model, "body.*.bias"):
            bias.fill_(1)
    return model


# Faults: norm gains


@_fault("norm_gain", "pytorch/examples#516", _images, "body.[147].weight")
def norm_gain_centred_on_zero(fixed: bool) -> nn.Module:
    """The DCGAN rule for kernels, N(0, 0.02), is applied to batch-norm gains too."""
    model = _image_classifier(_conv_stack(3, norm=True))
    for gain in _select(model, "body.[147].weight"):
        gain.normal_(mean=1.0 if fixed else 0.0, std=BASE_STD)
    return model


@_fault("norm_gain", "pytorch/torchtitan#4489", _tokens, "norm.weight")
def final_norm_gain_zero(fixed: bool) -> nn.Module:
    """A plain final norm is zeroed like the (1 + weight) norms before it."""
    model = LanguageModel(norm_offset=1.0)
    model.norm = RMSNorm()
    if not fixed:
        model.norm.weight.zero_()
    return model


@_fault("norm_gain", "huggingface/transformers#40796", _tokens, "*norm.weight")
def offset_norm_filled_with_ones(fixed: bool) -> nn.Module:
    """A (1 + weight) norm is filled with ones. Only running it shows the gain of 2."""
    model = LanguageModel(norm_offset=1.0)
    if not fixed:
        for weight in _select(model, "*norm.weight"):
            weight.fill_(1)
    return model


# Faults: zeros in the wrong place, or missing from the right one


@_fault("adapter", "Guitaricet/relora#18", _tokens, "*.lora_A.weight")
def lora_both_factors_zero(fixed: bool) -> nn.Module:
    """Each factor's gradient is proportional to the other, so neither ever moves."""
    model = _adapted_language_model()
    if not fixed:
        for weight in _select(model, "*.lora_A.weight"):
            weight.zero_()
    return model


@_fault("adapter", "hao-ai-lab/FastVideo#781", _tokens, "*.lora_B.weight")
def lora_both_factors_random(fixed: bool) -> nn.Module:
    """The adapter disturbs the pretrained model before the first step."""
    model = _adapted_language_model()
    if not fixed:
        for weight in _select(model, "*.lora_B.weight"):
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    return model


@_fault("zero_rows", "axolotl-ai-cloud/axolotl#1666", _tokens, "embed_tokens.weight")
def untrained_token_rows(fixed: bool) -> nn.Module:
    """Reserved tokens of a pretrained model all share one vanishing vector."""
    model = _pretrained_language_model()
    if not fixed:
        model.embed_tokens.weight[-32:] *= 1e-19
    return model


# Deliberate: zeros that make a new part start as a no-op


@_deliberate("zero_branch", "Goyal et al. 2017, large-batch ResNet", _images)
def zero_residual_gamma() -> nn.Module:
    """The zero gain is the last step of a branch that a skip connection bypasses."""
    body = _conv_stack(1, norm=True)
    for _ in range(3):
        branch = _chain(
            conv1=_conv(32, 32, bias=False),
            bn1=nn.BatchNorm2d(32),
            act=nn.ReLU(),
            conv2=_conv(32, 32, bias=False),
            bn2=nn.BatchNorm2d(32),
        )
        branch.get_parameter("bn2.weight").zero_()
        body.extend([Residual(branch), nn.ReLU()])
    return _image_classifier(body)


class Modulated(nn.Module):
    """Residual MLP whose shift, scale and gate come from a zeroed projection."""

    def __init__(self) -> None:
        super().__init__()
        self.adaLN_modulation = _linear(WIDTH, 3 * WIDTH, 0.0)
        self.fc1 = _linear(WIDTH, HIDDEN, math.sqrt(2 / WIDTH))
        self.fc2 = _linear(HIDDEN, WIDTH, HIDDEN**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        condition = F.silu(x[:, :1])
        shift, scale, gate = self.adaLN_modulation(condition).chunk(3, dim=-1)
        hidden = F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift
        return x + gate * self.fc2(F.gelu(self.fc1(hidden)))


@_deliberate("zero_branch", "Peebles and Xie 2022, DiT", _sequences)
def adaln_zero() -> nn.Module:
    """Zero gates and a zero output layer: gradients reach the MLPs on step three."""
    return _chain(
        embed=_linear(WIDTH, WIDTH, WIDTH**-0.5),
        blocks=nn.Sequential(*(Modulated() for _ in range(3))),
        norm=nn.LayerNorm(WIDTH, elementwise_affine=False),
        final_layer=_linear(WIDTH, WIDTH, 0.0),
    )


@_deliberate("zero_branch", "Hu et al. 2021, LoRA", _tokens)
def lora_zero_up_projection() -> nn.Module:
    """Exactly one factor of each pair is zero."""
    return _adapted_language_model()


@_deliberate("zero_branch", "Touvron et al. 2021, CaiT", _sequences)
def layerscale() -> nn.Module:
    """A tiny constant vector closes each residual branch."""
    return _layerscale_model()


@_deliberate("zero_head", "huggingface/pytorch-image-models#1718", _vectors)
def zero_classifier_head() -> nn.Module:
    """Only the last linear layer is zero, and it receives a gradient."""
    model = _relu_mlp()
    model.get_parameter("head.weight").zero_()
    return model


# Deliberate: constants with a meaning


@_deliberate("special_bias", "Lin et al. 2017, focal loss", _images)
def focal_prior_bias() -> nn.Module:
    """One negative constant, on the last layer, that is the logit of a round prior."""
    return _dense_detector()


@_deliberate("special_bias", "Jozefowicz et al. 2015", _sequences)
def lstm_forget_bias() -> nn.Module:
    """Ones fill exactly the forget-gate quarter of the bias, in every layer."""
    return Recurrent(gated=True)


@_deliberate("special_bias", "Gu and Dao 2023, Mamba", _sequences)
def mamba_time_constants() -> nn.Module:
    """A rank-one ``A_log``, an all-ones ``D`` and a bias between -6.9 and -2.3."""
    return _state_space_model()


@_deliberate("offset_norm", "huggingface/transformers#40796", _tokens)
def offset_norm_stored_as_zeros() -> nn.Module:
    """All norm weights are zero, yet every norm's output has unit size."""
    return LanguageModel(norm_offset=1.0)


@_deliberate("special_rows", "torch.nn.Embedding, padding_idx", _tokens)
def zero_padding_row() -> nn.Module:
    """A single zero row, at the padding index."""
    return LanguageModel(2, padding_idx=1)


@_deliberate("special_rows", "huggingface/transformers#33325", _tokens)
def new_tokens_at_the_mean() -> nn.Module:
    """Added rows are nearly equal, because they start at the mean of the old ones."""
    model = _pretrained_language_model()
    for table in _select(model, "embed_tokens.weight", "lm_head.weight"):
        table[-8:] = table[:-8].mean(0) + 1e-6 * torch.randn(8, WIDTH)
    return model


# Deliberate: structured, low-rank kernels and tables


@_deliberate("structured", "Vaswani et al. 2017", _tokens)
def sinusoidal_positions() -> nn.Module:
    """A frozen, low-rank table within [-1, 1] whose rows all have the same norm."""
    return _sinusoidal_encoder()


@_deliberate("structured", "Long et al. 2015, FCN", _images)
def bilinear_upsampling() -> nn.Module:
    """One symmetric tent filter on the channel diagonal, zeros elsewhere."""
    upsample = nn.ConvTranspose2d(21, 21, 4, stride=2, padding=1, bias=False)
    tent = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 4
    upsample.weight.copy_(torch.eye(21)[..., None, None] * torch.outer(tent, tent))
    return _chain(body=_conv_stack(2), score=_conv(32, 21, 1, gain=1), up=upsample)


@_deliberate("structured", "Aitken et al. 2017, ICNR", _images)
def icnr_subpixel() -> nn.Module:
    """Filters repeat in adjacent runs of four, directly before a 2x pixel shuffle."""
    expand = _conv(32, 128)
    expand.weight.copy_(expand.weight[:32].repeat_interleave(4, dim=0))
    return _chain(
        body=_conv_stack(2),
        expand=expand,
        shuffle=nn.PixelShuffle(2),
        act=nn.ReLU(),
        to_rgb=_conv(32, 3, gain=1),
    )


# Deliberate: unusual scales that the forward pass makes up for


class Sine(nn.Module):
    """The SIREN activation."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(30 * x)


@_deliberate("compensated_scale", "Sitzmann et al. 2020, SIREN", _coordinates)
def siren() -> nn.Module:
    """Weights are 30 times smaller than He's, and the activation multiplies by 30."""
    model = nn.Sequential()
    for fan_in, fan_out in [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 3)]:
        layer = nn.Linear(fan_in, fan_out)
        bound = math.sqrt(6 / fan_in) / 30 if len(model) else 1 / fan_in
        layer.weight.uniform_(-bound, bound)
        model.extend([layer, Sine()])
    return model[:-1]


def _fan_in_language_model(logit_scale: float) -> LanguageModel:
    model = LanguageModel(logit_scale=logit_scale)
    for table in _select(model, "embed_*"):
        table.normal_()
    for weight in _select(model, "*_proj.weight", "lm_head.weight"):
        weight.normal_(std=weight.shape[1] ** -0.5)
    return model


@_deliberate("compensated_scale", "Yang et al. 2022, muP", _tokens)
def mup() -> nn.Module:
    """Unit embeddings, zero queries over random keys, and a zero readout."""
    model = _fan_in_language_model(logit_scale=1 / (WIDTH // HEADS))
    for weight in _select(model, "*.q_proj.weight", "lm_head.weight"):
        weight.zero_()
    return model


@_deliberate("compensated_scale", "Radford et al. 2019, GPT-2", _tokens)
def depth_scaled_residuals() -> nn.Module:
    """Only the matrices that write to the stream are sqrt(2 * depth) smaller."""
    return LanguageModel(12)


# Deliberate: copies


@_deliberate("intended_copy", "Komatsuzaki et al. 2022, sparse upcycling", _tokens)
def upcycled_experts() -> nn.Module:
    """The equal experts are copies of a trained MLP, behind a fresh router."""
    model = _pretrained_language_model()
    for block in [m for m in model.modules() if isinstance(m, Block)]:
        block.mlp = Mixture([copy.deepcopy(block.mlp) for _ in range(4)])
    return model


@_deliberate("intended_copy", "Press and Wolf 2017", _tokens)
def tied_embeddings() -> nn.Module:
    """Two keys name one storage."""
    return LanguageModel(tied=True)


class WithAverage(nn.Module):
    """A network and the frozen copy that will track its moving average."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.model_ema = copy.deepcopy(model).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


@_deliberate("intended_copy", "Polyak averaging, target networks", _vectors)
def ema_copy() -> nn.Module:
    """A whole subtree is mirrored under another prefix, frozen and never called."""
    return WithAverage(_relu_mlp())
