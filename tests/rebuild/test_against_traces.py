"""A rebuilt graph should give each layer the place that tracing the module shows."""

from dataclasses import replace

import pytest
import torch

from initaudit.analysis.pipeline import analyse
from initaudit.probe.live import read_module, read_state_dict
from tests.probe import zoo
from tests.rebuild import handwritten

HANDWRITTEN = """lenet activation_declared_last lists_walked_together generator unet bottlenecks
    inverted_residuals separate_heads stock_transformer recurrent task_heads"""
STOCK = "resnet vit swin convnext gpt2 llama t5 mixtral mamba"


def places(model, exact):
    """A file that names no activation only has to know whether there is one."""
    return {
        layer.tensor.identity if layer.kind == "embedding" else layer.name: (
            layer.kind,
            layer.role,
            layer.fan_in,
            layer.fan_out,
            layer.activation.name if exact else layer.activation.name == "none",
            layer.ahead.bypassed,
        )
        for layer in analyse(model).layers
        if layer.role != "unused" and "relative" not in layer.name
    }


@pytest.mark.parametrize("name", [*HANDWRITTEN.split(), *STOCK.split()])
def test_every_form_agrees_with_the_trace(name):
    torch.manual_seed(0)
    module, example = zoo.build(name) if name in STOCK.split() else getattr(handwritten, name)()
    traced = read_module(module, example if isinstance(example, dict) else (example,))
    whole = replace(traced, graph=None)
    state_dict = replace(whole, modules=read_state_dict(module.state_dict()).modules, config={})
    unordered = replace(whole, tensors=dict(sorted(whole.tensors.items())), modules={})
    assert places(whole, exact=True) == places(traced, exact=True)
    assert places(state_dict, exact=False) == places(traced, exact=False)
    assert places(unordered, exact=False) == places(traced, exact=False)
