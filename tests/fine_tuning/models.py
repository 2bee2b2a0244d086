"""Small pretrained models, which are downloaded once."""

import copy
from functools import cache

import torch
import transformers

TOKENS = torch.randint(5, 1000, (4, 12), generator=torch.Generator().manual_seed(0))


@cache
def _loaded(kind, name):
    return getattr(transformers, kind).from_pretrained(name)


def bert():
    model = copy.deepcopy(_loaded("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"))
    model.pooler = None
    return model


def gpt2():
    return copy.deepcopy(_loaded("AutoModelForCausalLM", "distilbert/distilgpt2"))


def failing(report):
    return {x.rule: x.tensors for x in report.findings if x.severity != "note"}
