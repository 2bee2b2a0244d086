"""A pickle reader that imports nothing and calls nothing: it only records what a pickle asks for.

``pickle.Unpickler`` can be kept from running code, but not from allocating a memo of any size or
hashing keys that take forever. Here every step takes constant time, apart from the bytes it reads.
"""

import struct
from collections.abc import Callable
from typing import Any, BinaryIO

from initaudit.formats import limits
from initaudit.formats.source import InputFile

LONGEST_KEY = 4096


class Global:
    """A class or function that the pickle names."""

    __slots__ = ("module", "name")

    def __init__(self, module: str, name: str) -> None:
        if not (type(module) is type(name) is str) or len(module) + len(name) > LONGEST_KEY:
            raise ValueError("not a name")
        self.module = module
        self.name = name


NAMELESS = Global("", "")


class Instance:
    """What calling ``maker`` would have made, and what the pickle then put into it."""

    __slots__ = ("args", "elements", "entries", "maker", "state")

    def __init__(self, maker: Any, args: Any) -> None:
        self.maker: Global = maker if type(maker) is Global else NAMELESS
        self.args: tuple[Any, ...] = args if type(args) is tuple else ()
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None
        self.elements: list[Any] | None = None

    @property
    def fields(self) -> dict[Any, Any]:
        """Its ``__dict__``."""
        match self.state:
            case dict(fields) | (dict(fields), _) | (None, dict(fields)):
                return fields
        return {}


def entries_of(value: Any) -> dict[Any, Any]:
    """The entries of a dict or of any subclass, such as ``OrderedDict``."""
    if type(value) is Instance:
        return value.entries or {}
    return value if type(value) is dict else {}


def _key(key: Any) -> str | Instance:
    """Keys become short text, or objects that hash by identity: no file can make those collide."""
    if type(key) is str and len(key) <= LONGEST_KEY:
        return key
    if type(key) is int and key.bit_length() <= 64:
        return str(key)
    return key if type(key) is Instance else Instance(None, ())


def _set_items(target: Any, flat: list[Any]) -> None:
    if type(target) is Instance:
        if target.entries is None:
            target.entries = {}
        target = target.entries
    dict.update(target, zip(map(_key, flat[::2]), flat[1::2], strict=True))


def _adopt_pairs(ordered: Instance) -> None:
    """Python 2 gave an ``OrderedDict`` its entries as a list of pairs."""
    (pairs,) = ordered.args
    _set_items(ordered, [item for key, value in pairs for item in (key, value)])
    list.clear(pairs)  # so that a file cannot have one list worked through many times


def _adopt_class(made: Instance) -> None:
    """Protocol 1 makes every object with ``copyreg._reconstructor(class, base, state)``."""
    if made.args and type(made.args[0]) is Global:
        made.maker, made.args = made.args[0], ()


def _extend(target: Any, values: list[Any]) -> None:
    if type(target) is Instance:
        if target.elements is None:
            target.elements = []
        target = target.elements
    list.extend(target, values)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


# Opcodes as in the standard library's ``pickletools``, for protocols 1 to 5.
_NUMBERS = {b"M": struct.Struct("<H"), b"J": struct.Struct("<i"), b"G": struct.Struct(">d")}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_EMPTY: dict[bytes, Callable[[], Any]] = {b"}": dict, b"]": list, b"\x8f": list}
_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
#: The width of the length, and what to make of that many bytes.
_SIZED: dict[bytes, tuple[int, Callable[[bytes], Any]]] = {
    b"X": (4, _text),
    b"\x8c": (1, _text),
    b"\x8d": (8, _text),
    b"U": (1, _text),
    b"T": (4, _text),
    b"C": (1, bytes),
    b"B": (4, bytes),
    b"\x8e": (8, bytes),
    b"\x96": (8, bytes),
    b"\x8a": (1, _long),
    b"\x8b": (4, _long),
}
_OLD_MAKERS = {"OrderedDict": _adopt_pairs, "_reconstructor": _adopt_class}
_IGNORED = {b"\x80": 1, b"\x95": 8}  # the protocol, and a frame's length


class Unpickler:
    """Reads pickles from a stream. The limits hold for all of them together."""

    def __init__(self, stream: BinaryIO, file: InputFile) -> None:
        self.stream = stream
        self.file = file
        self._steps = 0
        self._bytes = limits.Budget(limits.PICKLE_BYTES, file.path)
        self._references = limits.Budget(limits.PICKLE_REFERENCES, file.path)

    def load(self, persistent_load: Callable[[Any], Any] = lambda _: None) -> Any:
        """The next pickle's object. Sets come as lists."""
        try:
            return self._run(persistent_load)
        except (LookupError, ValueError, TypeError, struct.error):
            raise self.file.error("is truncated or corrupt: its pickle cannot be read") from None

    def _take(self, size: int) -> bytes:
        self._bytes.spend(size)
        data = self.stream.read(size)
        if len(data) < size:
            raise ValueError("truncated")
        return data

    def _line(self) -> str:
        line = self.stream.readline(LONGEST_KEY)
        self._bytes.spend(len(line))
        return _text(line[:-1])

    def _run(self, persistent_load: Callable[[Any], Any]) -> Any:
        read, number = self.stream.read, int.from_bytes
        stack: list[Any] = []
        below: list[list[Any]] = []  # the stacks under each mark
        memo: list[Any] = []
        # One loop with the commonest steps first: a call per step would double its time.
        for step in range(self._steps, limits.PICKLE_STEPS.most):
            op = read(1)
            if op == b"r" or op == b"q":
                index = number(read(4 if op == b"r" else 1), "little")
                if index == len(memo):
                    memo.append(stack[-1])
                elif index <= step:
                    memo += [None] * (index + 1 - len(memo))
                    memo[index] = stack[-1]
                else:
                    raise ValueError("a memo index that no pickler reaches")
            elif op == b"h":
                stack.append(memo[read(1)[0]])
            elif op == b"K":
                stack.append(read(1)[0])
            elif op == b"(":
                below.append(stack)
                stack = []
            elif op == b"t" or op == b"\x91":
                below[-1].append(tuple(stack))
                stack = below.pop()
            elif op == b"R" or op == b"\x81":
                args = stack.pop()
                stack[-1] = Instance(stack[-1], args)
                if args and stack[-1].maker.name in _OLD_MAKERS:
                    _OLD_MAKERS[stack[-1].maker.name](stack[-1])
            elif op in _SIZED:
                width, make = _SIZED[op]
                stack.append(make(self._take(number(read(width), "little"))))
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op in _TUPLES:
                stack[-_TUPLES[op] :] = [tuple(stack[-_TUPLES[op] :])]
            elif op in _NUMBERS:
                stack.append(_NUMBERS[op].unpack(read(_NUMBERS[op].size))[0])
            elif op == b"\x94":
                memo.append(stack[-1])
            elif op == b"j":
                stack.append(memo[number(read(4), "little")])
            elif op == b"Q":
                self._references.spend(1)
                stack[-1] = persistent_load(stack[-1])
            elif op in _EMPTY:
                stack.append(_EMPTY[op]())
            elif op == b".":
                self._steps = step + 1
                return stack.pop()
            else:
                stack = self._rare_step(op, stack, below)
        raise limits.PICKLE_STEPS.error(self.file.path)

    def _rare_step(self, op: bytes, stack: list[Any], below: list[list[Any]]) -> list[Any]:
        """Take one step, and return the stack that is then on top."""
        match op:
            case b"u":
                _set_items(below[-1][-1], stack)
                return below.pop()
            case b"e" | b"\x90":
                _extend(below[-1][-1], stack)
                return below.pop()
            case b"o":
                below[-1].append(Instance(stack[0], tuple(stack[1:])))
                return below.pop()
            case b"1":
                return below.pop()
            case b"s":
                _set_items(stack[-3], stack[-2:])
                del stack[-2:]
            case b"a":
                _extend(stack[-2], [stack.pop()])
            case b"b":
                state = stack.pop()
                if type(stack[-1]) is Instance:
                    stack[-1].state = state
            case b"c":
                self._references.spend(1)
                stack.append(Global(self._line(), self._line()))
            case b"\x93":
                stack[-2:] = [Global(stack[-2], stack[-1])]
            case b"\x92":
                stack[-3:] = [Instance(stack[-3], stack[-2])]
            case b"I" | b"L":  # large integers in Python 2 or protocol 1, and the latter's booleans
                digits = self._line()[:32].removesuffix("L")
                stack.append(digits == "01" if digits in ("00", "01") else int(digits))
            case b"0":
                stack.pop()
            case b"2":
                stack.append(stack[-1])
            case _:
                self.stream.read(_IGNORED[op])
        return stack
