"""The std that each known scheme gives a layer, and the one that suits it."""

import math
from functools import lru_cache

from initaudit.analysis.layers import Kind, Place, Role, Weights
from initaudit.model.record import Law
from initaudit.statistics.distribution import Distribution

#: Schemes that a recipe can name.
_WITH_FORMS = ("he_normal", "he_uniform", "xavier_normal", "xavier_uniform")
DECLARABLE = tuple(sorted((*_WITH_FORMS, "lecun", "orthogonal", "pytorch_default")))
#: Fixed stds that people choose whatever the fan. They name a draw, and never prove one.
COMMON_STDS = (0.02, 0.01, 1.0, 0.1, 0.05, 0.001)
#: Kurtosis is 1.8 for uniform values, 2.4 for a truncated and 3 for a full normal.
UNIFORM_KURTOSIS = 2.1
#: ELU lies above this gain at 1.28. Softplus and SELU, which LeCun's scale suits, lie below it.
RECTIFYING_GAIN = 1.15
#: A recorded std is as exact as that of a sample of this size.
EXACT_SIZE = 1 << 20
#: A std this close to a textbook choice is that choice. Xavier lies 13% below He for a layer that
#: narrows threefold.
ACCEPTED = 0.07
RELU_GAIN = math.sqrt(2)


def tolerance(size: int, floor: float = 0.03, sigmas: float = 4) -> float:
    """How far, in logarithm, a sample's std may lie from that of its distribution."""
    return floor + sigmas / math.sqrt(2 * size)


def near(std: float, target: float, size: int, floor: float = 0.03, sigmas: float = 4) -> bool:
    return std > 0 and target > 0 and abs(math.log(std / target)) <= tolerance(size, floor, sigmas)


def stored_fans(layer: Place) -> tuple[int, int]:
    """Fans as ``torch.nn.init`` reads them off the shape, blind to groups, strides and layout."""
    shape, size = layer.tensor.shape, layer.tensor.size
    return size // shape[0], size // shape[1]


def rectifies(layer: Place) -> bool:
    """Whether its activation is of ReLU's family, and so calls for He's gain."""
    function = layer.activation
    return function.slope is None and not function.bounded and function.gain > RECTIFYING_GAIN


def scheme_std(scheme: str, fan_in: int, fan_out: int, gain: float = RELU_GAIN) -> float:
    """For one of ``DECLARABLE``. ``gain`` is He's or the orthogonal matrix's."""
    if scheme.startswith("xavier"):
        return math.sqrt(2 / (fan_in + fan_out))
    if scheme == "orthogonal":
        return gain / math.sqrt(max(fan_in, fan_out))
    return {"lecun": 1.0, "pytorch_default": 3**-0.5}.get(scheme, gain) / math.sqrt(fan_in)


def declared_stds(scheme: str, layer: Place) -> list[float]:
    """What a scheme may give this layer, by its true fans or by torch's; the true one first."""
    gains = [layer.activation.gain, RELU_GAIN] if rectifies(layer) else [RELU_GAIN]
    fans = [(layer.fan_in, layer.fan_out), stored_fans(layer)][layer.kind is Kind.EMBEDDING :]
    if layer.kind is Kind.RECURRENT and scheme == "pytorch_default":
        fans = [(layer.fan_out, layer.fan_out)]
    return [scheme_std(scheme, *pair, gain) for pair in fans for gain in gains]


def expected_std(layer: Place) -> float:
    """The std that passes a unit signal on at unit size."""
    if layer.declared_gain is not None:
        return layer.declared_gain / math.sqrt(layer.fan_in)
    gain = 1.0 if layer.role is Role.HEAD and not rectifies(layer) else layer.activation.gain
    return gain / math.sqrt(layer.fan_in) / layer.multiplier


def suitable_stds(layer: Weights) -> list[float]:
    """Every textbook choice for its activation."""
    expected = expected_std(layer)
    if layer.declared_gain is not None:
        return [expected]
    modes = [1 / math.sqrt(layer.fan_in), 1 / math.sqrt(layer.fan_out)]
    if layer.distribution is Distribution.ORTHOGONAL:
        modes.append(1 / math.sqrt(max(layer.tensor.shape[0], stored_fans(layer)[0])))
    if rectifies(layer):
        return [gain * mode for gain in (layer.activation.gain, RELU_GAIN) for mode in modes] + [
            expected
        ]
    modes += [
        scheme_std("xavier", *fans) for fans in ((layer.fan_in, layer.fan_out), stored_fans(layer))
    ]
    gains = {"tanh": (1, 5 / 3), "sigmoid": (1, 4), "selu": (1, 0.75), "sin": (1, RELU_GAIN)}
    unit = expected * math.sqrt(layer.fan_in)
    return [unit * gain * mode for gain in gains.get(layer.activation.name, (1,)) for mode in modes]


@lru_cache(maxsize=1024)  # a model has few distinct shapes
def _candidates(
    form: str, fans: tuple[tuple[int, int], ...], suited: float | None, activation: str, kind: Kind
) -> dict[float, str]:
    """Schemes by the logarithm of their std, the likeliest first.

    ``fans`` are the true and the stored ones. ``suited`` is He's std, where the layer rectifies.
    """
    names = [f"xavier_{form}"]
    names.insert(activation != "selu", "lecun")
    names.insert(0 if suited else 2, f"he_{form}")
    names += ["pytorch_default"] if form == "uniform" else []
    listed = [(name, scheme_std(name, *pair)) for pair in fans for name in names]
    if suited:
        listed.append((f"he_{form}", suited))
    if kind is Kind.RECURRENT and form == "uniform":
        listed.insert(0, ("pytorch_default", scheme_std("pytorch_default", fans[0][1], 1)))
    listed += [(f"he_{form}", RELU_GAIN / math.sqrt(fan_out)) for _, fan_out in fans]
    listed += [(f"normal({std:g})", std) for std in COMMON_STDS if form == "normal"]
    found: dict[float, str] = {}
    for name, std in listed:
        found.setdefault(math.log(std), name)
    return found


def accepted_std(layer: Weights, floor: float = ACCEPTED) -> float | None:
    """The textbook choice for its activation that its std agrees with, if there is one."""
    std, slack = layer.stats.std, math.exp(tolerance(layer.stats.size, floor))
    fitting = [target for target in suitable_stds(layer) if target / slack <= std <= target * slack]
    return min(fitting, key=lambda target: abs(target - std)) if fitting else None


def closest_scheme(layer: Weights, law: Law | None = None) -> str | None:
    """The known scheme that explains a fresh layer's std, or its recorded law, if one does."""
    stats = layer.stats
    if law:
        sample = stats.sample._replace(kurtosis=law.kurtosis)
        stats = stats._replace(size=EXACT_SIZE, mean=law.mean, std=law.std, sample=sample)
    if layer.distribution is Distribution.ORTHOGONAL:
        return "orthogonal"
    if not stats.std or abs(stats.mean) > stats.std:
        return None
    sharp = stats.size < 256 and stats.peak < 1.85 * stats.std
    form = "uniform" if sharp or stats.sample.kurtosis < UNIFORM_KURTOSIS else "normal"
    fans = (layer.fan_in, layer.fan_out), stored_fans(layer)
    suited = expected_std(layer) if rectifies(layer) else None
    candidates = _candidates(form, fans, suited, layer.activation.name, layer.kind)
    # Within the sampling noise, the earlier and likelier scheme wins.
    noise, own = 2 / math.sqrt(2 * stats.size), math.log(stats.std)
    errors = [abs(own - logarithm) for logarithm in candidates]
    limit = max(min(errors), noise) + 1e-9
    name, error = next(x for x in zip(candidates.values(), errors, strict=True) if x[1] <= limit)
    return name if error <= tolerance(stats.size, 0.05) else None
