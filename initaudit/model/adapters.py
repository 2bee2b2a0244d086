"""The keys under which PEFT and kohya's scripts keep an adapter's factors."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class Method(StrEnum):
    #: The update is a product of matrices: LoRA and its variants, with AdaLoRA's diagonal between.
    LOW_RANK = "low-rank"
    HADAMARD = "LoHa"
    KRONECKER = "LoKr"
    SCALING = "IA3"


#: For each method, its factors in the order in which one is chosen to start at zero.
_FACTORS = {
    Method.LOW_RANK: "lora_E lora_embedding_A lora_B lora_up lora_A lora_down lora_embedding_B",
    Method.HADAMARD: "hada_w2_b hada_w2_a hada_w1_b hada_w1_a hada_t1 hada_t2",
    Method.KRONECKER: "lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2",
    Method.SCALING: "ia3_l",
}
_METHODS = {name.lower(): method for method, names in _FACTORS.items() for name in names.split()}
_MAGNITUDE = "lora_magnitude_vector"
#: After the factor may come the adapter's own name, and ``weight``.
_KEY = re.compile(
    rf"(?:(.*)\.)?({'|'.join([*_METHODS, _MAGNITUDE])})"
    r"(?:\.(?!weight$|bias$)([^.]+))?(?:\.weight)?",
    re.IGNORECASE,
)


class Adapter(NamedTuple):
    """One update of one layer."""

    method: Method
    #: The first is the one that starts at zero.
    factors: tuple[str, ...]
    #: The weight that it adapts, if the model holds that.
    base: str | None = None
    #: DoRA's length for each row of the adapted weight.
    magnitude: str | None = None

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*self.factors, *filter(None, [self.magnitude]))


def named_adapters(keys: Iterable[str]) -> list[Adapter]:
    own, found = dict.fromkeys(keys), dict[tuple[str, str], dict[str, str]]()
    likely = (key for key in own if "lo" in (x := key.lower()) or "hada_" in x or "ia3_" in x)
    for parts in filter(None, map(_KEY.fullmatch, likely)):
        found.setdefault((parts[1] or "", parts[3]), {})[parts[2].lower()] = parts[0]
    adapters = []
    for (host, _), held in found.items():
        if factors := [name for name in _METHODS if name in held]:
            prefix = f"{host}." * bool(host)
            bases = (f"{prefix}{name}weight" for name in ("base_layer.", "base.", "linear.", ""))
            base, keys = (
                next(filter(own.__contains__, bases), None),
                tuple(map(held.__getitem__, factors)),
            )
            adapters.append(Adapter(_METHODS[factors[0]], keys, base, held.get(_MAGNITUDE)))
    return adapters
