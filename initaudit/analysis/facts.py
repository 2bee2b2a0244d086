"""Everything that the analysis knows about one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from initaudit.analysis.declared import written
from initaudit.analysis.layers import Attention, Layer, Role, State, Vector
from initaudit.analysis.placement import Placement
from initaudit.analysis.propagation import Flow
from initaudit.analysis.propagation.moments import Moments
from initaudit.analysis.reparametrized import Reparametrized
from initaudit.analysis.topology import Topology
from initaudit.model import ops
from initaudit.model.adapters import Adapter
from initaudit.model.guesses import Guesses
from initaudit.model.hints import Hints
from initaudit.model.measurements import Measured
from initaudit.model.network import Model
from initaudit.model.ops import Source
from initaudit.model.record import Written
from initaudit.model.tensor import Tensor
from initaudit.statistics.memory import Memory
from initaudit.statistics.summary import Stats


def _values(layer: Layer) -> object:
    """Equal for a matrix and its transposed copy, which is how an exporter may store a tie."""
    return layer.stats.size, layer.stats.low, layer.stats.high, f"{layer.stats.std:.3g}"


@dataclass(frozen=True, eq=False, repr=False)
class Facts:
    """Made by ``pipeline.analyse``."""

    model: Model
    hints: Hints
    memory: Memory
    #: What had to be guessed to rebuild the graph.
    guesses: Guesses
    placement: Placement
    #: By node, what the probe saw.
    measured: Mapping[int, Measured]
    #: The tensors as the layers use them: a reparametrized weight is one tensor.
    tensors: Mapping[str, Tensor]
    #: By name, for ``tensors`` and for the model's ``extras`` and ``held``.
    stats: Mapping[str, Stats]
    extra_stats: Mapping[str, Stats]
    #: In forward order.
    layers: Sequence[Layer]
    vectors: Mapping[str, Vector]
    #: The state of each tensor, and of the model.
    states: Mapping[str, State]
    state: State
    #: What the user said of some of them.
    declared: Mapping[str, State]

    @property
    def topology(self) -> Topology:
        return self.placement.topology

    @property
    def structure(self) -> Source:
        """Where the graph came from."""
        return self.model.structure

    @property
    def rebuilt(self) -> bool:
        return self.model.graph is None

    @property
    def adapters(self) -> list[Adapter]:
        return self.placement.adapters

    @property
    def adapting(self) -> set[str]:
        return self.placement.adapting

    @cached_property
    def declared_fresh(self) -> set[str]:
        return {name for name, state in self.declared.items() if state is State.FRESH}

    @cached_property
    def declared_trained(self) -> set[str]:
        return set(self.declared) - self.declared_fresh

    @cached_property
    def layer_named(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in reversed(self.layers)}

    @cached_property
    def layer_at(self) -> dict[int, Layer]:
        """The layer that each node applies."""
        return {node: self.layers[i] for node, i in self.placement.layer_at.items()}

    @cached_property
    def attentions(self) -> list[Attention]:
        return [
            Attention(node, *(None if i is None else self.layers[i] for i in sources))
            for node, sources in self.placement.attentions.items()
        ]

    @cached_property
    def learning(self) -> list[Layer]:
        """The layers that the network uses and, if it trains any, trains. Adapters are apart."""
        used = [layer for layer in self.layers if layer.role not in (Role.UNUSED, Role.ADAPTER)]
        if any(layer.tensor.trainable for layer in self.layers):
            return [layer for layer in used if layer.tensor.trainable is not False]
        return used

    def next_layers(self, node: int) -> list[Layer]:
        """The first layers on each path after a node."""
        after = (i for i in self.topology.beyond(node) if i != node)
        return [self.layer_at[i] for i in after if i in self.layer_at]

    def is_parameter(self, name: str) -> bool:
        """As opposed to a mask, a statistic or another buffer."""
        if name in self.layer_named or name in self.vectors or name in self.adapting:
            return True
        trainable = self.tensors[name].trainable
        if trainable is None:
            return name.endswith(("weight", "bias")) and self.stats[name].sample.distinct > 2
        return trainable

    def written(self, name: str) -> Written | None:
        """How a tensor came by its values, if that was recorded."""
        return written(self.model, self.tensors, name)

    def name_of(self, key: str) -> str:
        """The name for a stored key, which may be one part of a reparametrized weight."""
        return self._folded.get(key, key)

    @cached_property
    def _folded(self) -> dict[str, str]:
        folded = {n: x for n, x in self.tensors.items() if isinstance(x, Reparametrized)}
        return {key: name for name, x in folded.items() for key in (x.key, *x.others)}

    def is_fresh(self, name: str) -> bool:
        """Whether this tensor is judged as an initialization."""
        return self.states[name] is not State.TRAINED

    @cached_property
    def _heads(self) -> dict[object, Layer]:
        return {_values(x): x for x in self.layers if x.role is Role.HEAD and not x.stats.constant}

    def ties(self, name: str) -> list[str]:
        """Every name of this tensor, its own included."""
        names = self.placement.uses.aliases[self.tensors[name].identity]
        if self.model.format != "onnx":
            return names
        # An exporter merges whatever is equal; only a table and its head are really one.
        layers = filter(None, map(self.layer_named.get, names))
        pair = [layer.name for layer in layers if layer.role in (Role.TOKEN, Role.HEAD)]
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

        recorded = self.model.record.tensors if self.model.record else {}

        def values(name: str, label: str) -> Moments:
            if name in changed:
                return changed[name]
            stats = self.layer_named[name].stats_of(label) if label else self.stats[name]
            # The verdict on recorded code must not depend on the draw.
            if law := recorded[name].law if name in recorded and not label else None:
                return Moments(law.mean, law.std * law.std).clipped()
            return Moments(stats.mean, stats.std * stats.std).clipped()

        return Flow(self.placement, values, self.measured if measured else {})

    @cached_property
    def predicted(self) -> Flow:
        return self.propagate({})

    @cached_property
    def flow(self) -> Flow:
        """The signal at each node: measured where the probe ran, predicted elsewhere."""
        return self.propagate({}, measured=True) if self.measured else self.predicted

    @cached_property
    def doubts(self) -> list[int | None]:
        """By node, the first op before it that the propagation does not know."""
        doubts: list[int | None] = []
        for index, node in enumerate(self.topology.nodes):
            earlier = next((doubts[i] for i in node.inputs if doubts[i] is not None), None)
            unknown = (
                isinstance(node.op, (ops.Opaque, ops.Power)) and not self.topology.static[index]
            )
            own = index if unknown and earlier is None else earlier
            doubts.append(None if isinstance(node.op, ops.Index) else own)
        return doubts

    @cached_property
    def last_hidden(self) -> list[int]:
        """The nodes that the heads read or, in a model without a head, its outputs."""
        nodes, static = self.topology.nodes, self.topology.static
        heads = [x.node for x in self.layers if x.role is Role.HEAD and x.node is not None]
        outputs = [i for i in self.topology.outputs if not isinstance(nodes[i].op, ops.Index)]
        found = [i for head in heads for i in nodes[head].inputs] if heads else outputs
        return [index for index in dict.fromkeys(found) if not static[index]]
