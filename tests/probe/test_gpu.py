"""A GPU's results against the CPU's. These skip where there is none."""

import pytest
import torch

import initaudit
from initaudit.probe.live import read_module
from tests.probe import zoo
from tests.probe.helpers import by_module, mlp, sizes

GPU = "cuda" if torch.cuda.is_available() else "mps"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(GPU == "mps" and not torch.backends.mps.is_available(), reason="no GPU"),
]


@pytest.mark.parametrize("name", ["resnet", "llama", "branching"])  # free of dropout
def test_the_probe_defaults_to_the_gpu_and_agrees_with_the_cpu(name):
    module, inputs = zoo.build(name)
    cpu, gpu = (read_module(module, inputs, True, device) for device in ("cpu", None))
    assert gpu.measurements.device.startswith(GPU)
    assert all(parameter.is_cpu for parameter in module.parameters())
    for path, measured in by_module(cpu).items():
        assert sizes(by_module(gpu)[path]) == pytest.approx(sizes(measured), rel=0.02)


def test_weights_on_the_gpu_are_audited_and_repaired_there():
    module = mlp(depth=20, width=64)
    cpu = initaudit.audit(module)
    gpu = initaudit.audit(module.to(GPU))
    assert [f[:3] for f in gpu.findings] == [f[:3] for f in cpu.findings]
    assert [x.std for x in gpu.layers] == pytest.approx([x.std for x in cpu.layers], rel=1e-4)
    assert not gpu.ok
    assert initaudit.reinitialize(module).ok
    assert module[0].weight.device.type == GPU


def test_the_gpus_random_state_is_kept():
    generator = torch.get_device_module(GPU)
    module, inputs = zoo.build("encoder")
    before = generator.get_rng_state()
    read_module(module, inputs, probe=True)
    assert torch.equal(generator.get_rng_state(), before)
