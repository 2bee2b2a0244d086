"""The JSON in a ``.pt2`` archive, and a walk over it that evaluates none of its text.

The layout is that of ``torch/_export/serde/schema.py``.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from initaudit.formats import limits
from initaudit.formats.archive import Archive
from initaudit.formats.aten.translate import SURPRISES
from initaudit.formats.side_files import read_json
from initaudit.formats.source import InputFile, Span
from initaudit.formats.stored import StoredTensor, checked_shape, complex_pairs
from initaudit.model.dtypes import DTYPES

Json = dict[str, Any]

_TYPE_NAMES = """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128
    bool bfloat16 uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    uint32 uint64"""
SCALAR_TYPES = dict(zip((*range(1, 14), *range(28, 36)), _TYPE_NAMES.split(), strict=True))
#: Stands in for a size that depends on the data.
UNKNOWN_SIZE = 2
#: An export in eval mode fixes these arguments at False; the audit is about training.
TRAINING_FLAGS = ("training", "train", "use_input_stats")
ATEN = "torch.ops.aten."
KEYWORD = 2


def size_of(size: Json) -> Any:
    """A size, or the one that a symbolic size had in the example."""
    known = size.get("as_expr", {}).get("hint") or size
    return next((known[k] for k in ("as_int", "as_bool", "as_float") if k in known), UNKNOWN_SIZE)


class Payload(NamedTuple):
    """A stored weight or constant. ``data`` is None if it is pickled, as tensor subclasses are."""

    data: Span | None
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    trainable: bool

    def tensor(self) -> StoredTensor | None:
        """None unless it holds plain floats."""
        if self.data is None or self.dtype not in DTYPES:
            return None
        layout = (self.shape, DTYPES[self.dtype], self.offset, self.strides)
        return StoredTensor(self.data, *layout, trainable=self.trainable)

    def floats(self) -> tuple[StoredTensor, ...]:
        """Its values, also if they are complex."""
        if self.data is None or not self.data.size:
            return ()
        plain = self.tensor()
        return (
            (plain,)
            if plain
            else complex_pairs(self.data, self.dtype, self.shape, self.offset, self.strides)
        )


class Program:
    """The one exported program in an archive."""

    def __init__(self, path: Path) -> None:
        self.file = InputFile(path)
        self._archive = Archive(self.file)
        self._root = self._archive.root_of("archive_format") or ""
        folder = f"{self._root}models/"
        names = [n for n in self._archive.members if n.startswith(folder) and n.endswith(".json")]
        if len(names) != 1:
            raise self.file.error(f"holds {len(names)} exported programs, where one is needed")
        name = names[0].removeprefix(folder).removesuffix(".json")
        with self.checked():
            module = read_json(self._archive[names[0]])["graph_module"]
            self.graph: Json = module["graph"]
            self.signature: Json = module["signature"]
            self.weights = self._payloads("weights", name)
            self.constants = self._payloads("constants", name)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Take any surprise in the JSON's structure for a corrupt file."""
        try:
            yield
        except (*SURPRISES, StopIteration) as error:
            raise self.file.error("is corrupt: its program does not follow the format") from error
        except RecursionError:
            raise self.file.error("is corrupt: its program is nested too deeply") from None

    def shape_of(self, meta: Json, field: str = "sizes") -> tuple[int, ...]:
        return checked_shape([size_of(size) for size in meta[field]], self.file.path)

    def _payloads(self, kind: str, name: str) -> dict[str, Payload]:
        folder = f"{self._root}data/{kind}/"
        if f"{folder}{name}.pt" in self._archive.members:
            raise self.file.error("was exported by a torch older than 2.9: export it again")
        payloads = {}
        config = read_json(self._archive[f"{folder}{name}_{kind}_config.json"])["config"]
        for key, entry in config.items():
            if meta := entry["tensor_meta"]:
                payloads[key] = Payload(
                    None if entry["use_pickle"] else self._archive[folder + entry["path_name"]],
                    SCALAR_TYPES[meta["dtype"]],
                    self.shape_of(meta),
                    self.shape_of(meta, "strides"),
                    size_of(meta["storage_offset"]),
                    bool(entry["is_param"] and meta["requires_grad"]),
                )
        return payloads

    def inputs(self) -> Iterator[tuple[str, str, str | None]]:
        """For each tensor that the graph takes: its name there, and its kind and key if stored."""
        for spec in self.signature["input_specs"]:
            ((kind, fields),) = spec.items()
            if kind in ("parameter", "buffer", "tensor_constant"):
                yield fields["arg"]["name"], kind, fields[f"{kind}_name"]
            elif kind == "user_input" and "as_tensor" in fields["arg"]:
                yield fields["arg"]["as_tensor"]["name"], kind, None

    def outputs(self) -> list[Json]:
        """What the model returns, without the buffers that it updates."""
        specs = self.signature["output_specs"]
        return [spec["user_output"]["arg"] for spec in specs if "user_output" in spec]


class Instruction(NamedTuple):
    """One node, with its arguments looked up."""

    target: str
    args: list[Any]
    kwargs: dict[str, Any]
    #: The names of its results, each with its description if it is a tensor.
    results: list[tuple[str | None, Json | None]]
    node: Json

    @property
    def modules(self) -> list[tuple[str, str]]:
        """The path and bare class name of each module that ran it, the outermost first."""
        entries = (
            e.split(",") for e in self.node["metadata"].get("nn_module_stack", "").split(";")
        )
        return [(e[1], e[2].rpartition(".")[2]) for e in entries if len(e) == 3 and "." in e[2]]


def _names(arguments: Sequence[Json]) -> list[str | None]:
    names: list[str | None] = []
    for argument in arguments:
        ((kind, value),) = argument.items()
        for item in value if kind == "as_tensors" else [value]:
            names.append(item.get("name", item.get("as_name")) if isinstance(item, dict) else None)
    return names


class Interpreter(ABC):
    """Walks a graph, with whatever a subclass takes a tensor to be."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._count = 0

    @abstractmethod
    def apply(self, instruction: Instruction) -> Sequence[Any]:
        """The instruction's results."""

    def literal(self, kind: str, value: Any) -> Any:
        """An argument that is no tensor and no number: a type, a layout, a device."""
        return value

    def _argument(self, argument: Json, graph: Json, known: dict[str, Any]) -> Any:
        ((kind, value),) = argument.items()
        if kind == "as_none":
            return None
        if kind == "as_tensor":
            return known[value["name"]]
        if kind == "as_name":
            if value in known:
                return known[value]
            tables = (graph.get(f"sym_{kind}_values", {}) for kind in ("int", "float", "bool"))
            return size_of(next(table[value] for table in tables if value in table))
        if kind == "as_tensors":
            return [known[item["name"]] for item in value]
        if kind in ("as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor"):
            return self._argument(value, graph, known)
        if kind in ("as_sym_ints", "as_sym_bools", "as_sym_floats", "as_optional_tensors"):
            return [self._argument(item, graph, known) for item in value]
        if kind in ("as_float", "as_floats"):  # infinities are spelled out
            return float(value) if kind == "as_float" else list(map(float, value))
        return value["graph"] if kind == "as_graph" else self.literal(kind, value)

    def _instruction(self, node: Json, graph: Json, known: dict[str, Any]) -> Instruction:
        target, args, kwargs = node["target"], [], {}
        for given in node["inputs"]:
            value = self._argument(given["arg"], graph, known)
            value = True if given["name"] in TRAINING_FLAGS else value
            if given.get("kind") == KEYWORD:
                kwargs[given["name"]] = value
            else:
                args.append(value)
        if target == f"{ATEN}_native_batch_norm_legit_no_training.default":
            target, args = f"{ATEN}native_batch_norm.default", [*args[:5], True, *args[5:]]
        results = [(name, graph["tensor_values"].get(name)) for name in _names(node["outputs"])]
        return Instruction(target, args, kwargs, results, node)

    def run(self, graph: Json, known: dict[str, Any], outputs: Sequence[Json]) -> list[Any]:
        """``known`` holds the graph's inputs by name."""
        self._count += len(graph["nodes"])
        limits.GRAPH_NODES.check(self._count, self.program.file.path)
        for node in graph["nodes"]:
            if node["outputs"] and "._assert" not in node["target"]:
                instruction = self._instruction(node, graph, known)
                names = (name or "" for name, _ in instruction.results)
                known.update(zip(names, self.apply(instruction), strict=False))
        return [self._argument(output, graph, known) for output in outputs]

    def call(self, graph: Json, operands: Sequence[Any]) -> list[Any]:
        """Run a graph that a node holds: a branch, or a region without gradients."""
        known = {name or "": x for name, x in zip(_names(graph["inputs"]), operands, strict=True)}
        return self.run(graph, known, graph["outputs"])
