"""Attention, feed-forwards, mixtures, state-space mixers and channel gates."""

from initaudit.model import ops
from initaudit.model.ops import USUAL_HEAD_SIZE, Function, NormKind, Reduction, Source
from initaudit.rebuild import names
from initaudit.rebuild.builder import setting, stated
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.groups import flip, gated_inputs, is_head_list, projections
from initaudit.rebuild.implied import implied_by
from initaudit.rebuild.signal import Signal, Support
from initaudit.rebuild.tree import Type, Unit


class Sublayers:
    """Emits into a chain. Later blocks of a stack share what only its first one shows."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._bucketed_heads = 0

    def project(self, unit: Unit, node: int) -> int:
        """A module that is one linear map, whatever wraps it."""
        for leaf in unit.leaves():
            if leaf.type in (Type.LINEAR, Type.CONV):
                node = self._chain.apply(leaf, node)
            elif leaf.type is Type.NORM:
                node = self._chain.norm(leaf, node)
        return node

    def attention(self, unit: Unit, outputs: list[Unit], signal: Signal) -> Signal:
        """An attention module, and its output projection if it has one."""
        chain, output, first = self._chain, next(iter(outputs), None), projections(unit)[0]
        if is_head_list(first):
            mixed = chain.join([self._attend(head, None, signal) for head in first.children])
        else:
            mixed = self._attend(unit, output, signal)
        return (
            mixed if output is None else Signal(self.project(output, mixed.node), output.width_out)
        )

    def _attend(self, unit: Unit, output: Unit | None, signal: Signal) -> Signal:
        chain, query, pair = self._chain, unit.find(names.QUERY), unit.find(names.KEY_VALUE)
        fused = unit.find(names.FUSED_QKV) or unit.find(names.FUSED_IN_ATTENTION)
        context = signal.node
        if _is_cross(unit):
            context = (chain.memory or chain.start(0)).node
        if query is None and fused is not None:
            total = fused.width_out
            width = output.width_in if output and output.width_in < total else total // 3
            shared = (total - width) // 2
            parts = chain.pieces(self.project(fused, signal.node), [width, shared, shared])
            if context != signal.node:
                parts[1:] = chain.pieces(self.project(fused, context), [width, shared, shared])[1:]
        else:
            assert query is not None
            width, parts = query.width_out, [self.project(query, signal.node)]
            if both := pair or fused:
                parts += chain.pieces(self.project(both, context), [both.width_out // 2] * 2)
            else:
                sources = (unit.find(names.KEY), unit.find(names.VALUE))
                parts += [self.project(source, context) for source in sources if source]
        head_norms = [c for c in unit.children if c.type is Type.NORM and c.word in names.HEAD_NORM]
        for norm in head_norms:
            slot = int("k" in norm.word)
            parts[slot] = chain.norm(norm, parts[slot])
        if names.COSINE_ATTENTION in unit.tensors:
            parts[:2] = (chain.add(ops.Norm(NormKind.RMS), part) for part in parts[:2])
        size, scale = self._head(unit, width)
        node = chain.add(ops.Attention(size, scale), *parts)
        for child in unit.children:
            if child.type is Type.NORM and child.word in names.INNER_NORM:
                node = chain.norm(child, node)
        return Signal(node, width)

    def _head(self, unit: Unit, width: int) -> tuple[int | None, float | None]:
        """The head size and the scale of the logits, where they are known."""
        sources = [unit.attrs, self._chain.config]
        buckets = unit.named.get(names.BUCKET_BIAS)
        if buckets is not None and buckets.weight is not None:
            self._bucketed_heads = buckets.weight.shape[-1]
        terse = all(len(child.word) == 1 for child in projections(unit))
        bucketed = self._bucketed_heads or names.UNSCALED_LOGITS_KEY in self._chain.config
        heads = setting(sources, names.HEAD_COUNT_KEYS, int) or self._bucketed_heads
        size = setting(sources, names.HEAD_SIZE_KEYS, int) or (width // heads if heads else None)
        if terse and bucketed and "o" in unit.named and unit.named["o"].bias is None:
            self._chain.unscaled_logits = True
            return size or USUAL_HEAD_SIZE, 1.0
        return (width if unit.width_out < unit.width_in else size or None), implied_by(
            self._chain.config
        ).attention

    def gated(self, units: list[Unit], signal: Signal) -> Signal | None:
        """``down(act(gate(x)) * up(x))``, with two matrices or a fused one; else None."""
        chain, layers = self._chain, [unit for unit in units if unit.layers]
        if len(layers) == 2 and all(layer.type is Type.LINEAR for layer in layers):
            up, down = sorted(layers, key=lambda layer: layer.width_out == signal.width)
            if (
                not up.width_in == down.width_out == signal.width
                or up.width_out != 2 * down.width_in
            ):
                return None
            gate, value = chain.pieces(chain.apply(up, signal.node), [down.width_in] * 2)
        elif (ups := gated_inputs(layers)) and ups[0].width_in == signal.width:
            (down,) = (layer for layer in layers if layer not in ups)
            gate, value = (chain.apply(up, signal.node) for up in ups)
        else:
            return None
        function = chain.usual_activation
        if function.source is Source.ASSUMED:  # nearly every gate is smooth
            function = Function("silu", (), Source.ASSUMED)
        node = chain.add(ops.Multiply(), chain.apply_function(gate, function, down), value)
        for norm in units:
            if norm.type is Type.NORM and norm.width_in == down.width_in != signal.width:
                node = chain.norm(norm, node)
        return Signal(chain.apply(down, node), signal.width, last=down)

    def routed(self, unit: Unit, experts: list[int], signal: Signal) -> int:
        """Each token takes some of the experts' outputs, by weights that sum to about one."""
        chain = self._chain
        node = chain.add(ops.Select(), *experts)
        router = unit.find(names.ROUTER)
        if router is not None and router.layers == 1:
            count = router.width_out
            shares = chain.add(ops.Softmax(count), self.project(router, signal.node))
            node = chain.add(ops.Multiply(), node, chain.scaled(shares, float(count)))
        return node

    def excitation(self, unit: Unit, signal: Signal) -> Signal:
        """A squeeze-and-excitation gate. At the end of a branch, no activation comes before it."""
        chain, leaves = self._chain, list(unit.leaves())
        siblings = unit.parent.children if unit.parent else []
        in_line = (c for c in reversed(siblings) if c.layers and c.word not in names.SHORTCUT)
        at_end = unit is next(in_line, None)
        linear = at_end and signal.support < Support.SLOT
        signal = signal.without_activation() if linear else chain.activate(signal)
        first, second = (leaf for leaf in leaves if leaf.layers)
        functions = [function for leaf in leaves if (function := stated(leaf))]
        gates = [f for f in functions if f.name.endswith("sigmoid")] or [
            Function("sigmoid", (), Source.NAME)
        ]
        node = chain.apply(first, chain.add(ops.Pool(Reduction.MEAN), signal.node))
        for norm in leaves:
            if norm.type is Type.NORM and norm.width_in == first.width_out:
                node = chain.norm(norm, node)
        node = chain.apply_function(
            node, next((f for f in functions if f not in gates), chain.usual_activation), unit
        )
        node = chain.apply_function(chain.apply(second, node), gates[0], unit)
        return Signal(chain.add(ops.Multiply(), signal.node, node), signal.width, grid=signal.grid)

    def state_space(self, unit: Unit, signal: Signal) -> Signal | None:
        """A selective scan, taken as its gated skip path plus a term in the step size."""
        chain = self._chain
        found = [unit.named.get(name) for name in names.STATE_SPACE_LAYERS]
        first, conv, select, step, last = (
            u if u and u.type in (Type.LINEAR, Type.CONV) else None for u in found
        )
        if first is None or last is None:
            return None
        half = min(last.width_in, first.width_out // 2)
        x, gate = chain.pieces(chain.apply(first, signal.node), [half, first.width_out - half])
        silu = Function("silu", (), Source.NAME)
        x = chain.apply_function(x if conv is None else chain.apply(conv, x, conv.width_out), silu)
        if select is not None and step is not None:
            size = chain.apply(step, chain.apply(select, x))
            size = chain.apply_function(size, Function("softplus", (), Source.NAME), step)
            x = chain.add(ops.Add(), x, chain.add(ops.Multiply(), x, size))
        node = chain.add(ops.Multiply(), x, chain.apply_function(gate, silu))
        return Signal(chain.apply(last, node), last.width_out, last=last)


def orient_stack(experts: Unit, width: int) -> None:
    """Stacked experts are stored either way round. The model's width tells which."""
    layers = [child for child in experts.children if child.is_stack]
    if layers and max(layers, key=lambda u: u.width_in * u.width_out).width_in != width:
        largest = max(layer.width_in * layer.width_out for layer in layers)
        equal = all(layer.width_in * layer.width_out == largest for layer in layers)
        if not equal or sum(layer.width_in == width for layer in layers) * 2 < len(layers):
            for layer in layers:
                flip(layer)
    experts.children.sort(key=lambda child: child.width_in != width)


def _is_cross(unit: Unit) -> bool:
    return any(u is not None and u.word in names.CROSS_ATTENTION for u in (unit, unit.parent))
