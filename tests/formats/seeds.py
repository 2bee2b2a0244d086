"""Small valid files for the fuzzer to start from: ``python -m tests.formats.seeds FOLDER``."""

import copy
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

from tests.corpus import save_forms
from tests.formats.ranks import save_tiled
from tests.fuzz import PARSERS


def seed_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        nn.LeakyReLU(0.2),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 8),
        nn.LayerNorm(8),
        nn.GELU(),
        nn.Linear(8, 3),
    ).eval()


def save_seeds(folder, parsers=PARSERS):
    """Each form gets a folder of its own, with whatever side files it has."""
    savers = save_forms.FORMS | {"tiled": lambda model, path: save_tiled(model.state_dict(), path)}
    model = seed_model()
    with warnings.catch_warnings(action="ignore"):
        for form in (form for parser in parsers for form in PARSERS[parser]):
            (folder / form).mkdir(parents=True)
            savers[form](copy.deepcopy(model), folder / form / form)


if __name__ == "__main__":
    save_seeds(Path(sys.argv[1]), sys.argv[2:] or PARSERS)
