"""What a file may ask of a reader. Each limit is well above what real models need."""

from typing import NamedTuple

from initaudit.errors import ReadError

MIB = 1 << 20


class Limit(NamedTuple):
    """The most of something, and the words for it in a message."""

    most: int
    what: str

    def check(self, amount: int, path: object) -> None:
        if amount > self.most:
            raise self.error(path)

    def error(self, path: object) -> ReadError:
        return ReadError(f"{path} is past the limit of {self.most:,} {self.what}.")


#: A safetensors header (that library's own limit), a JSON file or a zip's directory.
HEADER_BYTES = Limit(100_000_000, "bytes in a header")
PICKLE_BYTES = Limit(256 * MIB, "bytes in a pickle")
#: A tensor takes about 30.
PICKLE_STEPS = Limit(5_000_000, "steps in a pickle")
#: Classes and storages, each of which takes as long as ten other steps.
PICKLE_REFERENCES = Limit(300_000, "references in a pickle")
CODE_BYTES = Limit(16 * MIB, "bytes of TorchScript code")
NESTING = Limit(100, "levels of nesting")
#: Values in a JSON file; attributes of all modules; entries of a checkpoint's containers.
ENTRIES = Limit(5_000_000, "entries")
CONTAINERS = Limit(250_000, "dicts, lists and objects")
MODULES = Limit(250_000, "modules")
NAME_BYTES = Limit(256 * MIB, "characters in all names")
TENSORS = Limit(250_000, "tensors")
#: NumPy allows 64, and the analysis adds a few.
AXES = Limit(32, "axes in a tensor")
#: Only a tensor that repeats its values (stride 0) can get near this.
ELEMENTS = Limit(1 << 48, "values in a tensor")
GRAPH_NODES = Limit(1_000_000, "nodes in a graph")
#: An ONNX node takes about 4. Functions that call each other stand for more than the file holds.
GRAPH_STEPS = Limit(1_000_000, "operands and nodes in a graph, with its functions inlined")
#: An ONNX node takes about 8, or 30 with the dynamo exporter's metadata.
PROTOBUF_FIELDS = Limit(5_000_000, "protobuf fields and messages")
TEXT_BYTES = Limit(16 * MIB, "bytes in one name or attribute")

#: Overlapping views and compression let a small file stand for much data. All tensors together
#: may take this many times the bytes of their files to read, plus the allowance.
CLAIM_FACTOR = 16
CLAIM_ALLOWANCE = 512 * MIB


def check_claim(claimed: int, held: int, path: object) -> None:
    if claimed > CLAIM_FACTOR * held + CLAIM_ALLOWANCE:
        raise ReadError(
            f"{path} claims more data than it holds: {claimed:,} bytes, "
            f"from {held:,} bytes on disk."
        )


class Budget:
    """A running total that must stay within a limit."""

    def __init__(self, limit: Limit, path: object) -> None:
        self._limit, self._path, self._spent = limit, path, 0

    def spend(self, amount: int) -> None:
        self._spent += amount
        if self._spent > self._limit.most:
            raise self._limit.error(self._path)
