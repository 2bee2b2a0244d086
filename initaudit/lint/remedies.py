"""The repairs that rules share: what a healthy tensor in a given place looks like."""

from initaudit.analysis.facts import Facts
from initaudit.analysis.gates import forget_gates, is_deliberate, sets_step_sizes
from initaudit.analysis.healthy import MODEST_STD, healthy_std
from initaudit.analysis.layers import Kind, Layer, Role, VectorRole
from initaudit.diagnosis.suspects import is_defective
from initaudit.formats.weights import words_of
from initaudit.model import ops
from initaudit.repair import actions
from initaudit.repair.actions import Fill, Normal, Orthogonal, Region, Repair, Rescale
from initaudit.statistics.distribution import is_garbage


def region_of(layer: Layer, index: int) -> Region | None:
    """Where a piece of a fused matrix lies in the stored tensor."""
    if len(layer.parts) == 1 or layer.tensor.shape[0] != layer.parts[-1].rows.stop:
        return None
    part = layer.parts[index]
    axis, span = (1, part.columns) if len(part.columns) < part.width else (0, part.rows)
    return Region(axis, span.start, span.stop)


def rescale(layer: Layer, std: float, part: int | None = None) -> Repair:
    """Keep the draw, and change only its size."""
    region = None if part is None else region_of(layer, part)
    stats = layer.stats if region is None or part is None else layer.part_stats[part]
    if not stats.std or not std:
        return Repair(layer.name, Normal(std) if std else Fill(), region)
    return Repair(layer.name, Rescale(std / stats.std, std), region)


def rescale_to_health(facts: Facts, layer: Layer) -> Repair:
    return rescale(layer, healthy_std(facts, layer))


def reset(facts: Facts, name: str) -> Repair | None:
    """Draw or fill a tensor anew, as its place calls for. None if only the model's code knows."""
    tensor, stats = facts.tensors[name], facts.stats[name]
    words = words_of(".".join(facts.model.source_names.get(name, name).split(".")[-2:]))
    if layer := facts.layer_named.get(name):
        return _reset_layer(facts, layer)
    if vector := facts.vectors.get(name):
        # A free factor may be a LayerScale, a temperature or an adapter's magnitude.
        lost = vector.role is VectorRole.SCALE and (is_garbage(stats) or not stats.finite)
        return None if lost else Repair(name, Fill(vector.neutral))
    if name.endswith(("running_var", "running_mean")):
        return Repair(name, Fill(float(name.endswith("var"))))
    if name.endswith(".bias") and facts.is_parameter(name) and len(tensor.shape) < 2:
        return Repair(name, Fill())
    is_token = tensor.trainable is not False and len(tensor.shape) > 1 and "token" in words
    return Repair(name, Normal(MODEST_STD)) if is_token else None


def _reset_layer(facts: Facts, layer: Layer) -> Repair | None:
    op = None if layer.node is None else facts.topology.nodes[layer.node].op
    if layer.role is Role.POSITION and not isinstance(op, ops.Embedding):
        return Repair(layer.name, Fill())  # it is only added, as a bias is
    if layer.role is Role.POSITION and layer.tensor.trainable is False:
        return None
    std = healthy_std(facts, layer)
    return Repair(layer.name, Normal(std) if std else Fill())


def cure(facts: Facts, name: str) -> Repair | None:
    """The least change that makes a tensor healthy: a sound draw is kept."""
    layer = facts.layer_named.get(name)
    sound = layer and not is_defective(layer)
    return rescale_to_health(facts, layer) if layer and sound else reset(facts, name)


def set_forget_gates(facts: Facts, name: str, level: float) -> list[Repair]:
    """Where one tensor holds both of a cell's biases, each gets its share."""
    gates, axis = forget_gates(facts, name), len(facts.tensors[name].shape) - 1
    return [Repair(name, Fill(level / len(gates)), Region(axis, g.start, g.stop)) for g in gates]


def bias_start(facts: Facts, name: str, keep: bool) -> list[Repair]:
    """Zero, but for forget gates and step sizes. ``keep`` leaves a bias that is right already."""
    layer = facts.vectors[name].layer
    if layer and sets_step_sizes(facts, layer):
        return [] if keep and is_deliberate(facts, name) else [Repair(name, actions.StepSizes())]
    gates = set_forget_gates(facts, name, 1.0) if layer and name == layer.biases[-1] else []
    prior = layer and layer.role is Role.HEAD and is_deliberate(facts, name)
    if keep and not gates and (facts.stats[name].zero or prior):
        return []
    return [Repair(name, Fill()), *gates]


def orthogonal(facts: Facts, layer: Layer, gain: float | None = None) -> list[Repair]:
    """Each part on its own. A kernel that sees every position gets a delta (Xiao et al. 2018)."""
    gain = (
        gain or layer.declared_gain or (1.0 if layer.role is Role.HEAD else layer.activation.gain)
    )
    op = None if layer.node is None else facts.topology.nodes[layer.node].op
    centred = layer.taps > 1 and all(length % 2 for length in layer.tensor.shape[2:])
    if centred and isinstance(op, ops.Conv) and op.stride == 1 and not op.transposed:
        return [Repair(layer.name, actions.DeltaOrthogonal(gain, layer.groups))]
    if layer.kind is Kind.LINEAR and len(layer.tensor.shape) == 3:
        regions = [Region(0, index, index + 1) for index in range(layer.tensor.shape[0])]
        return [Repair(layer.name, Orthogonal(gain), region) for region in regions]
    parts = dict.fromkeys(region_of(layer, index) for index in range(len(layer.parts)))
    return [Repair(layer.name, Orthogonal(gain), region) for region in parts]
