"""The manual pages of the two rules that need an earlier checkpoint, and so are no rule files."""

OVERWRITTEN = "overwritten-weights"
UNCHANGED = "unchanged-layer"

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
}
