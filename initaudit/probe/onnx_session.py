"""Makes a copy of an ONNX model run as in training, and show the values inside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import helper

from initaudit.errors import UsageError
from initaudit.formats.onnx.reader import Parsed
from initaudit.model.dtypes import Array
from initaudit.model.network import Model
from initaudit.probe import inputs
from initaudit.probe.inputs import INTEGERS, ROWS, TOKENS, VECTOR_ROWS, InputSpec
from initaudit.probe.onnx_norms import normalize_on_the_batch

#: Lengths to try for the free axes of a float input, by its rank.
LENGTHS = {2: (16, 16000), 3: (16, 1024, 3000), 4: (64, 224, 32), 5: (16, 32, 64)}
IMAGE_CHANNELS = 3

Feed = dict[str, Array]


class RunError(Exception):
    """onnxruntime refused the model or its inputs."""


def describe(feed: Feed) -> str:
    specs = (InputSpec(x.shape, x.dtype.name, name) for name, x in feed.items())
    return ", ".join(map(str, specs)) or "no input"


def rows(feed: Feed) -> int:
    return next((len(x) for x in feed.values() if x.ndim), 1)


def _dummy_shape(entry: onnx.ValueInfoProto, integer: bool, attempt: int) -> tuple[int, ...]:
    dims = entry.type.tensor_type.shape.dim
    lengths = (TOKENS,) if integer else LENGTHS.get(len(dims), (TOKENS,))
    vectors = not integer and len(dims) == 2 and dims[1].dim_value > 0
    free = [VECTOR_ROWS if vectors else ROWS] + [lengths[min(attempt, len(lengths) - 1)]] * len(
        dims
    )
    if len(dims) == 4:
        free[1] = IMAGE_CHANNELS
    for axis, dim in enumerate(dims):
        if dim.dim_value > 0:
            free[axis] = dim.dim_value
        elif dim.dim_param.startswith("past") and dim.dim_param.isidentifier():
            free[axis] = 0  # a cache of past tokens starts empty
    return tuple(free[: len(dims)])


class Runnable:
    """A copy of a model, which may be changed. ``name`` is the original, for messages."""

    #: That of the last run. onnxruntime falls back to the CPU's where another cannot start.
    provider: str

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._proto = onnx.load(path, format="protobuf", load_external_data=False)
        if self._proto.functions:
            self._proto = onnx.inliner.inline_local_functions(self._proto)
        weights = {tensor.name for tensor in self._proto.graph.initializer}
        self._inputs = [entry for entry in self._proto.graph.input if entry.name not in weights]
        if others := [e.name for e in self._inputs if not e.type.tensor_type.elem_type]:
            raise UsageError(f"{name} cannot be probed: its input {others[0]!r} is not a tensor")
        self._path.write_bytes(self._proto.SerializeToString())

    def _given(self, example: Any) -> dict[str, Any]:
        names = [entry.name for entry in self._inputs]
        rest, given = inputs.as_arguments(() if example is None else example)
        free: list[Any] = [name for name in names if name not in given]
        given |= zip([*free, *range(len(rest))], rest, strict=False)
        if not given.keys() <= set(names):
            raise UsageError(f"{self._name} takes these inputs: {', '.join(map(repr, names))}")
        return given

    def batches(self, example: Any, model: Model) -> Iterator[list[Feed]]:
        """Inputs to try, each as several runs: the user's, and dummies for the rest."""
        given, vocabulary, tried = self._given(example), inputs.vocabulary_of(model.graph), set()
        for attempt in range(max(map(len, LENGTHS.values()))):
            feed = self._feed(given, vocabulary, attempt, 0)
            if describe(feed) in tried:
                continue
            tried.add(describe(feed))
            if (count := rows(feed)) > 1:
                batched = (name for name, x in feed.items() if x.shape[:1] == (count,))
                yield [feed, feed | {name: np.roll(feed[name], 1, 0) for name in batched}]
            elif all(isinstance(item, InputSpec) for item in given.values()):
                yield [self._feed(given, vocabulary, attempt, run) for run in range(ROWS)]
            else:
                yield [feed]

    def _feed(self, given: dict[str, Any], vocabulary: int, attempt: int, run: int) -> Feed:
        feed: Feed = {}
        named: dict[str, int] = {}
        for entry in sorted(self._inputs, key=lambda entry: entry.name not in given):
            kind, dims = entry.type.tensor_type.elem_type, entry.type.tensor_type.shape.dim
            dtype, item = helper.tensor_dtype_to_np_dtype(kind), given.get(entry.name)
            if item is None:
                shape = _dummy_shape(entry, dtype.name in INTEGERS, attempt)
                item = InputSpec(
                    tuple(named.get(d.dim_param, n) for d, n in zip(dims, shape, strict=True))
                )
            if isinstance(item, InputSpec):
                spec = InputSpec(item.shape, dtype.name, entry.name)
                item = spec.sample(vocabulary, run * len(self._inputs) + len(feed))
            feed[entry.name] = np.asarray(
                item.detach().cpu() if hasattr(item, "detach") else item, dtype
            )
            named |= {
                d.dim_param: n
                for d, n in zip(dims, feed[entry.name].shape, strict=False)
                if d.dim_param
            }
        return {entry.name: feed[entry.name] for entry in self._inputs}

    def run(
        self,
        parsed: Parsed,
        folded: set[int],
        watched: dict[int, str],
        feeds: list[Feed],
        providers: list[Any],
    ) -> list[dict[int, Array]]:
        """The values of the watched nodes in each run. ``folded`` layers get a batch norm."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        renamed = normalize_on_the_batch(proto, parsed, folded)
        names = [renamed.get(name, name) for name in watched.values()]
        shown = {entry.name for entry in proto.graph.output}
        proto.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in names if name not in shown
        )
        target = self._path.with_name("probed.onnx")
        target.write_bytes(proto.SerializeToString())
        del proto
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        try:
            session = onnxruntime.InferenceSession(target, options, providers=providers)
            results = [session.run(names, feed) for feed in feeds]
            self.provider = session.get_providers()[0]
        except Exception as error:  # onnxruntime's errors share no other base class
            reason = " ".join(str(error).replace(str(target), self._name).split())
            raise RunError(reason[:400]) from None
        return [
            {node: x for node, x in zip(watched, result, strict=False) if _is_measurable(x)}
            for result in results
        ]


def _is_measurable(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.ndim > 0 and x.size > 0
