"""The manual pages of the rules that need more than one state of a model, so are no rule files."""

OVERWRITTEN = "overwritten-weights"
UNCHANGED = "unchanged-layer"
COLLAPSE = "training-collapse"

PAGES = {
    OVERWRITTEN: """\
Weights that were trained in the earlier checkpoint have been replaced.

Only `--compare` raises it.

## Why it matters

An initializer that runs after the pretrained weights were loaded, or a load that skipped some
keys, throws that training away without an error. It is a warning. A new last layer is how
transfer learning starts, so it is only a note.

## The fix

Initialize first and load afterwards, and check what `load_state_dict` reports as missing.""",
    UNCHANGED: """\
A layer did not train between the two checkpoints, while others did.

Only `--compare` raises it.

## Why it matters

The layer's values are the same, or only scaled, as weight decay leaves them when no gradient
arrives. If they are still the initial draw, the layer has never learned anything, which is a
warning. Trained layers are often frozen on purpose, so for them it is a note.

## The fix

Check that the layer's parameters require a gradient, that the optimizer was given them, and that
nothing detaches its output.""",
    COLLAPSE: """\
The model collapsed while it trained.

Only the training monitor raises it, one finding for each of its alerts. Settings do not change it.

## Why it matters

Once the units are dead, the rank is gone or no gradient reaches the first layers, the output no
longer depends on the input, and further steps seldom bring it back.

## The fix

Go back to a checkpoint from before the alert. Lower the learning rate or the weight decay, or warm
up for longer.""",
}
