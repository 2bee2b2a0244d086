"""Everything that the analysis knows about one model. Rules read nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from initaudit.analysis.layers import Layer
from initaudit.analysis.placement import Placement
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.state import Sign
from initaudit.analysis.topology import Topology
from initaudit.model.graph import Op
from initaudit.model.hints import Hints
from initaudit.model.measurements import Measured
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor
from initaudit.statistics.summary import Stats


def _values(layer: Layer) -> object:
    """Equal for a matrix and its transposed copy, which is how an exporter may store a tie."""
    return layer.stats.size, layer.stats.low, layer.stats.high, f"{layer.stats.std:.3g}"


class Facts:
    """Made by ``pipeline.analyse``."""

    #: "fresh", "trained" or "mixed".
    state = "fresh"

    def __init__(
        self,
        model: Model,
        hints: Hints,
        tensors: Mapping[str, Tensor],
        topology: Topology,
        measured: Mapping[int, Measured],
    ) -> None:
        self.model, self.hints, self.topology, self.measured = model, hints, topology, measured
        #: As the layers use them: a reparametrized weight is one tensor.
        self.tensors = tensors
        self.placement = Placement(topology, tensors, hints)
        self.layers = self.placement.layers
        self.vectors = self.placement.vectors
        self.attentions = self.placement.attentions
        self.layer_named: dict[str, Layer] = {layer.name: layer for layer in reversed(self.layers)}
        #: By name, for ``tensors`` and for the model's ``extras``.
        self.stats: dict[str, Stats] = {}
        self.extra_stats: dict[str, Stats] = {}
        self.signs: dict[str, Sign] = {}
        #: Gains that are taken to be stored minus one, although the graph does not add it.
        self.offsets: set[str] = set()

    @property
    def structure(self) -> str:
        """Where the graph came from."""
        if self.model.graph is not None:
            return "graph"
        return "module" if any(module.kind for module in self.model.modules.values()) else "name"

    def is_parameter(self, name: str) -> bool:
        """As opposed to a mask, a statistic or another buffer."""
        if name in self.layer_named or name in self.vectors:
            return True
        trainable = self.tensors[name].trainable
        if trainable is None:
            return name.endswith(("weight", "bias")) and self.stats[name].sample.distinct > 2
        return trainable

    def is_fresh(self, name: str) -> bool:
        """Whether training has left this weight or vector alone."""
        if layer := self.layer_named.get(name):
            return layer.state != "trained"
        vector, sign = self.vectors.get(name), self.signs.get(name)
        if vector and vector.layer:
            return vector.layer.state != "trained" and (
                sign is not Sign.MOVED or self.state == "fresh"
            )
        return self.state == "fresh" or (sign is Sign.EXACT and self.state == "mixed")

    @cached_property
    def _heads(self) -> dict[object, Layer]:
        return {_values(x): x for x in self.layers if x.role == "head" and not x.stats.constant}

    def ties(self, name: str) -> list[str]:
        """Every name of this tensor, its own included."""
        names = self.placement.aliases[self.tensors[name].identity]
        if self.model.format != "onnx":
            return names
        # An exporter merges whatever is equal; only a table and its head are really one.
        pair = [n for n in names if (x := self.layer_named.get(n)) and x.role in ("token", "head")]
        return pair if name in pair and self.tied_head(self.layer_named[name]) else [name]

    def tied_head(self, table: Layer) -> Layer | None:
        """The head that shares an embedding's values."""
        return self._heads.get(_values(table))

    @cached_property
    def measured_gradients(self) -> dict[str, float]:
        """By layer, relative to the last one's; empty unless the probe ran backward."""
        seen = {x.name: self.measured.get(x.output) for x in self.layers if x.output is not None}
        sizes = {name: m.gradient for name, m in seen.items() if m and m.gradient is not None}
        last = next((size for size in reversed(sizes.values()) if size), 1.0)
        return {name: size / last for name, size in sizes.items()}

    def propagate(self, changed: Mapping[str, Moments], measured: bool = False) -> Flow:
        """The flow as it would be if these tensors, and their ties, had other moments."""
        changed = {tie: moments for name, moments in changed.items() for tie in self.ties(name)}

        def values(name: str, label: str) -> Moments:
            if name in changed:
                return changed[name]
            stats = self.layer_named[name].stats_of(label) if label else self.stats[name]
            return Moments(stats.mean + (name in self.offsets), stats.std * stats.std).clipped()

        return Flow(self.topology, self.placement, values, self.measured if measured else None)

    @cached_property
    def predicted(self) -> Flow:
        return self.propagate({})

    @cached_property
    def flow(self) -> Flow:
        """Measured where the probe ran, predicted elsewhere."""
        return self.propagate({}, measured=True) if self.measured else self.predicted

    @cached_property
    def doubts(self) -> list[int | None]:
        """By node, the first op before it that the propagation does not know."""
        doubts: list[int | None] = []
        for index, node in enumerate(self.topology.nodes):
            earlier = next((doubts[i] for i in node.inputs if doubts[i] is not None), None)
            unknown = node.op in (Op.OPAQUE, Op.POWER) and not self.topology.static[index]
            own = index if unknown and earlier is None else earlier
            doubts.append(None if node.op is Op.INDEX else own)
        return doubts

    @cached_property
    def last_hidden(self) -> list[int]:
        """The nodes that the heads read, and the outputs that come from no head."""
        topology, found = self.topology, []
        heads = [
            layer.node for layer in self.layers if layer.role == "head" and layer.node is not None
        ]
        for index in heads:
            found += [i for i in topology.nodes[index].inputs if not topology.static[i]]
        if not heads:
            found += [i for i in topology.outputs if topology.nodes[i].op is not Op.INDEX]
        return [index for index in dict.fromkeys(found) if not topology.static[index]]
