"""Attention, feed-forwards, mixtures, state-space mixers and channel gates."""

from __future__ import annotations

from itertools import accumulate

from initaudit.analysis.lowering.patterns import USUAL_HEAD_SIZE
from initaudit.model.graph import Op
from initaudit.rebuild import names
from initaudit.rebuild.builder import setting, stated
from initaudit.rebuild.chain import Chain
from initaudit.rebuild.flow import Evidence, Flow, Function
from initaudit.rebuild.groups import flip, gated_inputs, is_head_list, projections
from initaudit.rebuild.tree import Job, Unit


def _pieces(chain: Chain, node: int, widths: list[int]) -> list[int]:
    return [
        chain.add(Op.SLICE, node, axis=-1, start=stop - width, stop=stop, pieces=len(widths))
        for width, stop in zip(widths, accumulate(widths), strict=True)
    ]


class Sublayers:
    """Emits into a chain. Later blocks of a stack share what only its first one shows."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._bucketed_heads = 0

    def project(self, unit: Unit, node: int) -> int:
        """A module that is one linear map, whatever wraps it."""
        for leaf in unit.leaves():
            if leaf.job in (Job.LINEAR, Job.CONV):
                node = self._chain.apply(leaf, node)
            elif leaf.job is Job.NORM:
                node = self._chain.norm(leaf, node)
        return node

    def attention(self, unit: Unit, outputs: list[Unit], flow: Flow) -> Flow:
        """An attention module, and its output projection if it has one."""
        chain, output, first = self._chain, next(iter(outputs), None), projections(unit)[0]
        if is_head_list(first):
            mixed = chain.join([self._attend(head, None, flow) for head in first.children])
        else:
            mixed = self._attend(unit, output, flow)
        return mixed if output is None else Flow(self.project(output, mixed.node), output.width_out)

    def _attend(self, unit: Unit, output: Unit | None, flow: Flow) -> Flow:
        chain, query, pair = self._chain, unit.find(names.QUERY), unit.find(names.KEY_VALUE)
        fused = unit.find(names.FUSED_QKV) or unit.find(names.FUSED_IN_ATTENTION)
        context = flow.node
        if _is_cross(unit):
            context = (chain.memory or chain.start(0)).node
        if query is None and fused is not None:
            total = fused.width_out
            width = output.width_in if output and output.width_in < total else total // 3
            shared = (total - width) // 2
            parts = _pieces(chain, self.project(fused, flow.node), [width, shared, shared])
            if context != flow.node:
                parts[1:] = _pieces(chain, self.project(fused, context), [width, shared, shared])[
                    1:
                ]
        else:
            assert query is not None
            width, parts = query.width_out, [self.project(query, flow.node)]
            if both := pair or fused:
                parts += _pieces(chain, self.project(both, context), [both.width_out // 2] * 2)
            else:
                sources = (unit.find(names.KEY), unit.find(names.VALUE))
                parts += [self.project(source, context) for source in sources if source]
        head_norms = [c for c in unit.children if c.job is Job.NORM and c.word in names.HEAD_NORM]
        for norm in head_norms:
            slot = int("k" in norm.word)
            parts[slot] = chain.norm(norm, parts[slot])
        if names.COSINE_ATTENTION in unit.tensors:
            parts[:2] = (chain.add(Op.NORM, part, kind="rms") for part in parts[:2])
        size, scale = self._head(unit, width)
        node = chain.add(Op.ATTENTION, *parts, unit=unit, head_size=size, scale=scale)
        for child in unit.children:
            if child.job is Job.NORM and child.word in names.INNER_NORM:
                node = chain.norm(child, node)
        return Flow(node, width)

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
        return (width if unit.width_out < unit.width_in else size or None), None

    def gated(self, units: list[Unit], flow: Flow) -> Flow | None:
        """``down(act(gate(x)) * up(x))``, with two matrices or a fused one; else None."""
        chain, layers = self._chain, [unit for unit in units if unit.layers]
        if len(layers) == 2 and all(layer.job is Job.LINEAR for layer in layers):
            up, down = sorted(layers, key=lambda layer: layer.width_out == flow.width)
            if not up.width_in == down.width_out == flow.width or up.width_out != 2 * down.width_in:
                return None
            gate, value = _pieces(chain, chain.apply(up, flow.node), [down.width_in] * 2)
        elif (ups := gated_inputs(layers)) and ups[0].width_in == flow.width:
            (down,) = (layer for layer in layers if layer not in ups)
            gate, value = (chain.apply(up, flow.node) for up in ups)
        else:
            return None
        node = chain.add(Op.MULTIPLY, chain.function(gate, chain.habit, down), value, unit=down)
        for norm in units:
            if norm.job is Job.NORM and norm.width_in == down.width_in != flow.width:
                node = chain.norm(norm, node)
        return Flow(chain.apply(down, node), flow.width, last=down)

    def routed(self, unit: Unit, experts: list[int], flow: Flow) -> int:
        """Each token takes some of the experts' outputs, by weights that sum to about one."""
        chain = self._chain
        node = chain.add(Op.SELECT, *experts, unit=unit)
        router = unit.find(names.ROUTER)
        if router is not None and router.layers == 1:
            count = router.width_out
            shares = chain.add(Op.SOFTMAX, self.project(router, flow.node), size=count)
            node = chain.add(Op.MULTIPLY, node, chain.scaled(shares, float(count)), unit=unit)
        return node

    def excitation(self, unit: Unit, flow: Flow) -> Flow:
        """A squeeze-and-excitation gate. At the end of a branch, no activation comes before it."""
        chain, leaves = self._chain, list(unit.leaves())
        siblings = unit.parent.children if unit.parent else []
        in_line = (c for c in reversed(siblings) if c.layers and c.word not in names.SHORTCUT)
        at_end = unit is next(in_line, None)
        flow = flow.settled() if at_end and flow.evidence < Evidence.SLOT else chain.activate(flow)
        first, second = (leaf for leaf in leaves if leaf.layers)
        functions = [function for leaf in leaves if (function := stated(leaf))]
        gates = [f for f in functions if f.name.endswith("sigmoid")] or [
            Function("sigmoid", "name")
        ]
        node = chain.apply(first, chain.add(Op.POOL, flow.node, unit=unit, kind="mean"))
        for norm in leaves:
            if norm.job is Job.NORM and norm.width_in == first.width_out:
                node = chain.norm(norm, node)
        node = chain.function(
            node, next((f for f in functions if f not in gates), chain.habit), unit
        )
        node = chain.function(chain.apply(second, node), gates[0], unit)
        return Flow(chain.add(Op.MULTIPLY, flow.node, node, unit=unit), flow.width, grid=flow.grid)

    def state_space(self, unit: Unit, flow: Flow) -> Flow | None:
        """A selective scan, taken as its gated skip path plus a term in the step size."""
        chain = self._chain
        found = [unit.named.get(name) for name in names.STATE_SPACE_LAYERS]
        first, conv, select, step, last = (
            u if u and u.job in (Job.LINEAR, Job.CONV) else None for u in found
        )
        if first is None or last is None:
            return None
        half = min(last.width_in, first.width_out // 2)
        signal, gate = _pieces(chain, chain.apply(first, flow.node), [half, first.width_out - half])
        silu = Function("silu", "name")
        signal = chain.function(
            signal if conv is None else chain.apply(conv, signal, conv.width_out), silu
        )
        if select is not None and step is not None:
            size = chain.apply(step, chain.apply(select, signal))
            size = chain.function(size, Function("softplus", "name"), step)
            signal = chain.add(Op.ADD, signal, chain.add(Op.MULTIPLY, signal, size))
        node = chain.add(Op.MULTIPLY, signal, chain.function(gate, silu))
        return Flow(chain.apply(last, node), last.width_out, last=last)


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
