"""How much of a model was judged. A pass has to rest on something."""

from initaudit.analysis.declared import matching
from initaudit.analysis.facts import Facts
from initaudit.errors import NotAModelError, UsageError
from initaudit.lint.settings import Settings
from initaudit.model import network, ops

_WAYS_OUT = {
    network.META: "save or audit the model once it has real values",
    network.LAZY: "run the model once first",
    network.EMPTY: "gather the weights first, as zero_to_fp32.py does",
    network.FLAT: "audit the model before it is wrapped, or its full state dict",
    network.FROZEN: "audit the module before torch.jit.freeze",
}
_USUAL_WAY_OUT = "audit the float weights that it was made from, or exclude it in the settings"


def behind_unknown_ops(facts: Facts) -> list[str]:
    """The matrices that only an unknown op reads, so that their fans and their job are unknown."""
    nodes = facts.topology.nodes
    operands = (nodes[i].op for x in nodes if isinstance(x.op, ops.Opaque) for i in x.inputs)
    names = dict.fromkeys(op.name for op in operands if isinstance(op, ops.Stored))
    matrices = (name for name in names if len(facts.tensors[name].shape) > 1)
    return [name for name in matrices if name not in facts.layer_named and facts.is_parameter(name)]


def unjudged_share(facts: Facts) -> float:
    """Of the parameters, counted as tensors, since a packed one hides its number of values."""
    unread, hidden = len(facts.model.unread), len(behind_unknown_ops(facts))
    if not unread + hidden:
        return 0.0
    return (unread + hidden) / (unread + sum(map(facts.is_parameter, facts.tensors)))


def require_judged(facts: Facts) -> None:
    """Raises unless some weight was held to the rules."""
    model = facts.model
    if facts.layers or facts.adapters or (facts.vectors and not (facts.rebuilt or model.unread)):
        return
    nothing = f"no weight of {model.path} can be judged"
    for key, reason in model.unread.items():
        raise UsageError(f"{nothing}: {key} is {reason}; {_WAYS_OUT.get(reason, _USUAL_WAY_OUT)}")
    if not facts.rebuilt:
        raise UsageError(f"{nothing}: its graph uses none as a layer")
    if all(len(tensor.shape) < 2 for tensor in model.tensors.values()):
        advice = f"if FSDP1 flattened them, {_WAYS_OUT[network.FLAT]}"
        raise UsageError(f"{nothing}: none is a matrix or a kernel; {advice}")
    from_a_module = model.modules or any("." in key for key in model.tensors)
    error = UsageError if from_a_module else NotAModelError
    raise error(f"{nothing}: no name says what its matrices are; name its code with --model")


def require_matches(facts: Facts, settings: Settings) -> None:
    """Raises if a glob of the settings covers nothing, as after a module was renamed."""
    hints = settings.hints
    for option, globs in (
        ("recipe", [recipe.glob for recipe in settings.recipe]),
        ("layers", [glob for glob, _ in (*hints.activations, *hints.gains)]),
    ):
        for glob in globs:
            matching(facts.model, facts.tensors, glob, f"the settings' {option} glob")
