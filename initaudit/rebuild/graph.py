"""From a model's keys to its graph."""

from collections.abc import Mapping

from initaudit.model import ops
from initaudit.model.graph import Graph
from initaudit.model.guesses import Guesses
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.rebuild import names
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.groups import classify
from initaudit.rebuild.implied import implied_by
from initaudit.rebuild.repeats import is_left_out
from initaudit.rebuild.signal import Signal
from initaudit.rebuild.structure import Walk
from initaudit.rebuild.tree import build_tree


def _with_tied_head(chain: Chain, signal: Signal) -> Signal:
    """``save_pretrained`` leaves out a head that is the token table."""
    table, classes = chain.table, chain.config.get("architectures")
    if table is None or table.weight is None or signal.width != table.width_out:
        return signal
    if not isinstance(classes, list) or chain.config.get("tie_word_embeddings") is False:
        return signal
    if not any(str(name).endswith(names.LANGUAGE_MODELS) for name in classes):
        return signal
    node = chain.before_tied_head(chain.activate(signal))
    return Signal(chain.add(ops.Linear(), node, chain.tensor(table.weight)), table.weight.shape[0])


def rebuild(
    model: Model,
    tensors: Mapping[str, Tensor],
    hints: Hints,
    guesses: Guesses,
    counts: Mapping[str, int],
) -> Graph:
    """A graph over these tensors. Those that have no known place are left out.

    ``counts`` says how many experts each stands for.
    """
    modules = {path: x for path, x in model.modules.items() if not is_left_out(path, counts)}
    root = build_tree(modules, tensors)
    classify(root, guesses)
    chain = Chain(model, tensors, hints, guesses, root)
    signal = Walk(chain, root, counts).emit(root, None)
    signal = signal and _with_tied_head(chain, signal)
    if signal and chain.table and signal.width == model.config.get("vocab_size"):
        signal = signal._replace(node=chain.scaled(signal.node, implied_by(model.config).logits))
    chain.leave(signal)
    return Graph(chain.nodes, chain.outputs)
