"""No value, however odd, makes a rule, a repair or a report raise."""

import math
import random

import pytest
import torch

import initaudit
from tests.corpus import networks

SPECS = [
    "mlp-relu-plain-d9-w24:he+bias=0.1",
    "mlp-tanh-resln-d4-w24:default",
    "cnn-gelu-resbn-d4-w8:xavier",
    "transformer-relu-posttied-d2-w16:default",
]
SIZES = [0.0, 5e-324, 1e-300, 1e-160, 1e-40, 1e-9, 1e9, 1e40, 1e160, 1e307, math.inf, math.nan]


@pytest.mark.parametrize("seed", range(24))
def test_tensors_of_any_size(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    spec = rng.choice(SPECS)
    net, example = networks.build(spec).double(), networks.example_input(spec)
    inputs = (example.double() if example.is_floating_point() else example,)
    share, sizes = rng.choice([0.1, 0.5, 1]), rng.sample(SIZES, rng.randint(1, 3))
    for values in (p.data for p in net.parameters() if rng.random() < share):
        rng.choice([values.normal_, values.uniform_, values.clone])()
        rng.choice([values.mul_, values.mul_, values.fill_])(rng.choice(sizes))
    finite = all(p.isfinite().all() for p in net.parameters())
    for report in (initaudit.audit(net.state_dict()), initaudit.audit(net, inputs, details=True)):
        assert finite or not report.ok
        assert all(report.render(form) for form in ("text", "json", "html"))
    initaudit.reinitialize(net, inputs)
