"""Patterns of today's libraries, told by their place in the graph."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import initaudit
from tests.corpus import field_faults
from tests.corpus.scoring import failing, traced


def rules(model, *inputs, **options):
    findings = initaudit.audit(model, inputs or None, **options).findings
    return {one.rule for one in findings if one.severity != "note"}


@pytest.mark.parametrize("via", ["static", "probe"])
@pytest.mark.parametrize("name", field_faults.CASES)
def test_a_reported_fault_is_traced_and_its_twin_passes(name, via):
    case = field_faults.CASES[name]
    assert not failing(case.build(fixed=True), case.example(), via)
    assert name in field_faults.NEEDS_INTENT or traced(case, via)


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.body, self.zero, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        nn.init.zeros_(self.zero.weight), nn.init.zeros_(self.zero.bias)
        self.gate = gate

    def forward(self, x):
        return self.head(self.body(x) * self.gate(self.zero(x)))


@pytest.mark.parametrize(
    ("gate", "blocks"),
    [
        (lambda z: 1 + z, False),
        (lambda z: 64 * z.softmax(1), False),
        (torch.sigmoid, False),
        (torch.tanh, True),
    ],
)
def test_a_zero_blocks_only_if_the_output_ignores_the_input(gate, blocks):
    assert rules(Gated(gate)) == ({"blocked-gradient"} if blocks else set())


class Neighbours(nn.Linear):
    def __init__(self, total):
        super().__init__(32, 32)
        self.total, self.before = total, nn.Linear(32, 32)

    def forward(self, x, edges):
        return super().forward(self.total(self.before(x).relu(), edges))


@pytest.mark.parametrize(
    "total",
    [
        lambda x, e: torch.zeros_like(x).index_add(0, e[0], x[e[1]]),
        lambda x, e: torch.zeros_like(x).scatter_add_(0, e[0, :, None].expand(-1, 32), x[e[1]]),
        lambda x, e: torch.sparse.mm(torch.sparse_coo_tensor(e, torch.ones(3000), (200, 200)), x),
    ],
)
def test_a_sum_over_neighbours_is_predicted(total):
    inputs = torch.randn(200, 32), torch.randint(200, (2, 3000))
    last = initaudit.audit(Neighbours(total), inputs, probe=True).layers[-1]
    assert last.predicted_rms == pytest.approx(last.measured_rms, rel=0.4)


class Quantizer(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.encode, self.decode = nn.Linear(32, 16), nn.Linear(16, 32)
        self.codes = nn.Parameter(spread * torch.randn(256, 16))

    def forward(self, x):
        z = self.encode(x)
        nearest = self.codes[(self.codes.square().sum(1) - 2 * z @ self.codes.T).argmin(1)]
        return self.decode(z + (nearest - z).detach())


@pytest.mark.parametrize(("spread", "collapses"), [(0.5, False), (300, True)])
def test_a_codebook_of_which_few_codes_are_used(spread, collapses):
    torch.manual_seed(0)
    found = rules(Quantizer(spread), torch.randn(512, 32), select="collapsed-choice")
    assert bool(found) == collapses


class Contrastive(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.left, self.right = nn.Linear(64, 64), nn.Linear(64, 64)
        self.scale = nn.Parameter(torch.tensor(scale))

    def forward(self, x):
        return F.normalize(self.left(x)) @ F.normalize(self.right(x)).T * self.scale.exp()


def test_a_temperature_that_is_not_a_logarithm():
    assert not rules(Contrastive(math.log(1 / 0.07)))
    named = {
        name
        for x in initaudit.audit(Contrastive(1 / 0.07)).findings
        if x.severity != "note"
        for name in x.tensors
    }
    assert named == {"scale"}


@pytest.mark.parametrize("probe", [False, True])
def test_a_siren_passes_and_a_sine_network_at_the_default_scale_does_not(probe):
    case = field_faults.CASES["siren_first_layer_too_slow"]
    model = case.build(fixed=True)
    assert not rules(model, case.example(), probe=probe)
    for layer in model[2::2]:
        layer.reset_parameters()
    assert rules(model, case.example(), probe=probe)


@pytest.mark.parametrize("name", ["repvit_m1", "efficientvit_m0", "resnest14d"])
def test_a_file_does_not_show_the_skip_around_a_zero_gain(name):
    import timm

    assert not rules(timm.create_model(name).state_dict())


def test_a_controlnets_zero_convolutions_pass_from_a_file():
    from diffusers import ControlNetModel

    blocks = ("CrossAttnDownBlock2D", "DownBlock2D")
    model = ControlNetModel(
        block_out_channels=(32, 64), down_block_types=blocks, cross_attention_dim=32
    )
    assert not rules(model.state_dict())


def repaired_vit(start):
    from benchmarks import language

    model = next(language.started("vit", 64, language.UNSEEN[start]))
    assert initaudit.reinitialize(model, language.example("vit")).ok
    return dict(model.named_parameters())


def test_a_tiny_part_is_brought_to_the_size_of_its_peers():
    weights = repaired_vit("feed-forward at 0.0002")
    stds = [x.std().item() for name, x in weights.items() if name.endswith("fc1.weight")]
    assert stds == pytest.approx([0.02] * 4, rel=0.1)


def test_positions_keep_up_with_patches_that_grow():
    weights = repaired_vit("all at 0.0001")
    assert weights["vit.embeddings.position_embeddings"].std().item() == pytest.approx(0.5, 0.1)


def test_layers_that_were_drawn_with_an_oversized_one_are_repaired_with_it():
    weights = repaired_vit("all at 0.4")
    assert weights["vit.layers.0.attention.o_proj.weight"].std() < 0.05
