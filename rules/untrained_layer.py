"""A part of a trained network is fresh.

## What it finds

Fresh blocks, embeddings, norms and LayerScales in a trained body, and whatever `--pretrained` names
but was never loaded. A new head, one new first layer, an adapter, a router and a new branch that
starts at zero are normal, and pass. `--fresh` accepts any other.

## Why it matters

The layer's keys were missing when the checkpoint was loaded, or an initializer ran afterwards. It
scrambles what the earlier layers learned before the later ones see it.

## Faulty

```python
model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(64, 64), nn.ReLU())))
for parameter in model.parameters():  # stands in for training
    parameter.data *= torch.randn(64, *[1] * (parameter.ndim - 1)).exp()
trained = {key: value.clone() for key, value in model.state_dict().items()}
model[2].reset_parameters()
```

## Healthy

Load the layer's weights, and initialize before loading, never after.

```python
model.load_state_dict(trained)
```

## Source

The documentation of `load_state_dict`, on `strict=False`.
"""

from initaudit.analysis.facts import Facts
from initaudit.analysis.layers import State
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.loading import Body, is_kept
from initaudit.lint.account import modules_of
from initaudit.lint.rule import ORIGIN, WARNING, Audit, Outcomes, count

EXPLAINS = ORIGIN
MOST_MODULES = 4
_UNFIXABLE = "only the checkpoint that they were trained in has these weights"


def _fresh(facts: Facts) -> set[str]:
    """A zero table or an unwritten tensor was not loaded either, but other rules name those."""
    return {
        n for n, state in facts.states.items() if state is State.FRESH and not is_kept(facts, n)
    }


def _places(facts: Facts, names: list[str], fresh: set[str]) -> str:
    kept = (name for name in facts.tensors if name not in fresh and facts.is_parameter(name))
    modules = modules_of(names, kept)
    return ", ".join(modules[:MOST_MODULES]) + " and others" * (len(modules) > MOST_MODULES)


def _never_loaded(audit: Audit) -> Outcomes:
    """The user's word says what should be trained, so here the evidence has to speak alone."""
    facts = audit.facts
    evident = analyse(facts.model, facts.hints._replace(pretrained=()), facts.memory)
    fresh = _fresh(evident) & facts.declared_trained - facts.adapting
    weights = [
        *(x.name for x in evident.layers),
        *(v.name for v in evident.vectors.values() if v.multiplies),
    ]
    if names := [name for name in dict.fromkeys(weights) if name in fresh]:
        message = f"Declared pretrained, but never loaded: {_places(facts, names, fresh)}. The "
        message += f"values of {count(names, 'tensor')} are as an initializer leaves them."
        yield audit.finding(WARNING, names, message, unfixable=_UNFIXABLE)


def check(audit: Audit) -> Outcomes:
    facts = audit.facts
    if facts.declared_trained:
        yield from _never_loaded(audit)
    if facts.state is not State.MIXED:
        return
    fresh = _fresh(facts)
    if names := [x for x in Body(facts, fresh).fresh_parts() if x not in facts.declared_fresh]:
        message = (
            f"Fresh within a trained body: {_places(facts, names, fresh)}. What the other layers "
        )
        message += "learned is scrambled. If that is meant, name them with --fresh."
        yield audit.finding(WARNING, names, message, unfixable=_UNFIXABLE)
