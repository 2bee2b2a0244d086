"""The most plausible graph of a model whose source has only names, shapes and perhaps classes.

``tree`` nests the keys, ``leaves``, ``groups`` and ``order`` say what each module is and when it
runs, and ``structure`` emits them. What a name means is in ``rebuild.names``.
"""

from __future__ import annotations

from collections.abc import Mapping

from initaudit.model.graph import Graph, Op
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.rebuild import names
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.flow import Flow
from initaudit.rebuild.groups import classify
from initaudit.rebuild.structure import Structure
from initaudit.rebuild.tree import build_tree


def _with_tied_head(chain: Chain, flow: Flow) -> Flow:
    """``save_pretrained`` leaves out a head that is the token table."""
    table, classes = chain.table, chain.config.get("architectures")
    if table is None or table.weight is None or flow.width != table.width_out:
        return flow
    if not isinstance(classes, list) or chain.config.get("tie_word_embeddings") is False:
        return flow
    if not any(str(name).endswith(names.LANGUAGE_MODELS) for name in classes):
        return flow
    node = chain.before_tied_head(chain.activate(flow))
    node = chain.add(Op.LINEAR, node, chain.tensor(table.weight), source="config")
    return Flow(node, table.weight.shape[0])


def rebuild(
    model: Model, shapes: Mapping[str, tuple[int, ...]], hints: Hints, residual: bool = True
) -> Graph:
    """A graph over the tensors of ``shapes``. Those that have no known place are left out.

    Without ``residual``, blocks that only look residual are taken as plain chains.
    """
    root = build_tree(model, shapes)
    classify(root, model.ordered)
    chain = Chain(model, hints)
    flow = Structure(chain, root, residual).emit(root, None)
    chain.leave(flow and _with_tied_head(chain, flow))
    return chain.graph
