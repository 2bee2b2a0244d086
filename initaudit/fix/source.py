"""A plan as a plain function of ``torch.nn.init`` calls, for users to put into their own code."""

from __future__ import annotations

import textwrap

_HELPERS = {
    "delta_orthogonal_": '''
def delta_orthogonal_(kernel, gain, groups):
    """An orthogonal matrix at the kernel's centre, for each group, and zeros around it."""
    centre = (..., *(length // 2 for length in kernel.shape[2:]))
    for block in kernel.zero_().chunk(groups):
        block[centre] = nn.init.orthogonal_(torch.empty(block.shape[:2]), gain)
''',
    "isometric_": '''
def isometric_(weight, gain, tau):
    """Singular values of one for the first quarter, then decaying."""
    left, values, right = torch.linalg.svd(torch.randn(weight.shape).flatten(1), False)
    beyond = torch.arange(1, len(values) + 1) + len(values) // -4
    weight.copy_((gain * left * torch.exp(-beyond.clamp(min=0) / tau) @ right).view(weight.shape))
''',
}


def as_function(lines: str) -> str:
    """A module that defines ``initialize(model)``."""
    helpers = [source for name, source in _HELPERS.items() if f"{name}(model" in lines]
    body = textwrap.indent(f"{lines}\nreturn model".strip(), "    ")
    function = f"\n@torch.no_grad()\ndef initialize(model):\n{body}\n"
    return "\n".join(["import torch\nfrom torch import nn\n", *helpers, function])
