"""What a config of transformers implies about the forward pass, which no weight shows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

_GEMMAS = "gemma gemma2 gemma3 gemma3_text recurrent_gemma vaultgemma"
#: The values of ``model_type`` whose norms add one to their gain, and whose tokens are multiplied
#: by the root of the width. ``tests/rebuild/test_configs.py`` holds both to the library.
OFFSET_GAINS = frozenset(f"{_GEMMAS} nemotron qwen3_next qwen3_5_text qwen3_5_moe_text".split())
SCALED_TOKENS = frozenset(_GEMMAS.split())


class Implied(NamedTuple):
    offset_gains: bool
    #: The factors on the tokens, on each residual branch and on the logits.
    tokens: float
    branches: float
    logits: float
    #: The factor on attention's logits, if it is not one over the root of the head size.
    attention: float | None


def _number(config: Mapping[str, Any], key: str) -> float | None:
    value = config.get(key)
    return float(value) if type(value) in (int, float) and 0 < value < 1e9 else None  # type: ignore[arg-type,operator]


def implied_by(config: Mapping[str, Any], width: int = 1) -> Implied:
    kind, scalar = str(config.get("model_type")), _number(config, "query_pre_attn_scalar")
    rooted = kind in SCALED_TOKENS or config.get("scale_embedding") is True
    return Implied(
        kind in OFFSET_GAINS,
        math.sqrt(width) if rooted else _number(config, "embedding_multiplier") or 1.0,
        _number(config, "residual_multiplier") or 1.0,
        (_number(config, "logit_scale") or 1.0) / (_number(config, "logits_scaling") or 1.0),
        scalar**-0.5 if scalar else _number(config, "attention_multiplier"),
    )
