"""TorchScript archives. The pickle has the modules and tensors; their settings are in the code.

That code is only searched as text, in the form that torch's own printer gives it.
"""

import json
import re
from typing import Any, NamedTuple

from initaudit.formats import limits
from initaudit.formats.archive import Archive
from initaudit.formats.pytorch.containers import load_zip
from initaudit.formats.pytorch.modules import (
    ModuleWalker,
    Parts,
    holds_quantized,
    packed,
    plain_attributes,
    tensor_attributes,
)
from initaudit.formats.pytorch.pickles import Instance
from initaudit.formats.pytorch.tensors import QUANTIZED, is_tensor, tensor_of
from initaudit.formats.source import InputFile
from initaudit.formats.weights import Group, Leaf, Unread
from initaudit.model.network import FROZEN, Module
from initaudit.model.tensor import Tensor

CLASS = re.compile(r"^class (\w{1,200})\(Module\):$", re.MULTILINE)
REGISTERED = re.compile(r"^  __(parameters|buffers)__ = \[(.*)", re.MULTILINE)
CONSTANT = re.compile(r"^  (\w{1,200}) : Final\[[^=\n]{1,200}= (.{1,200})$", re.MULTILINE)
ARGUMENT = re.compile(r"\[[^][]*\]|[^, ][^,]*")
#: Tracing turns a layer's settings into the arguments of its one call. Their names, by position.
TRACED_ARGUMENTS = {
    "_convolution": "_ _ _ stride padding dilation transposed output_padding groups",
    "_convolution_mode": "_ _ _ stride padding dilation groups",
    "leaky_relu": "_ negative_slope",
    "elu": "_ alpha",
    "celu": "_ alpha",
    "softplus": "_ beta",
    "hardtanh": "_ min_val max_val",
    "dropout": "_ p",
    "feature_dropout": "_ p",
    "embedding": "_ _ padding_idx",
    "batch_norm": "_ _ _ _ _ _ momentum eps",
    "layer_norm": "_ normalized_shape _ _ eps",
    "group_norm": "_ num_groups _ _ eps",
    "max_pool1d": "_ kernel_size stride padding",
    "max_pool2d": "_ kernel_size stride padding",
    "avg_pool1d": "_ kernel_size stride padding",
    "avg_pool2d": "_ kernel_size stride padding",
    "adaptive_avg_pool2d": "_ output_size",
    "pixel_shuffle": "_ upscale_factor",
}
CALL = re.compile(rf"torch\.({'|'.join(TRACED_ARGUMENTS)})_?\((.{{1,1000}})")


class ScriptClass(NamedTuple):
    #: For each parameter True, for each buffer False.
    registered: dict[str, bool]
    constants: dict[str, Any]


def read_script(archive: Archive) -> Group:
    file = archive.span.file
    root = load_zip(archive)
    if type(root) is not Instance:
        raise file.error("is corrupt: it is a TorchScript archive without a module")
    classes = _classes(archive)

    def parts_of(instance: Instance, file: InputFile, entries: limits.Budget) -> Parts:
        known = classes.get((instance.maker.module, instance.maker.name))
        if known is None:
            raise file.error(
                f"is corrupt: the code of its class {instance.maker.name!r} is missing"
            )
        entries.spend(len(instance.fields) + len(known.constants))
        leaves: dict[str, Leaf] = {}
        children = {}
        for name, value in instance.fields.items():
            if type(name) is not str or type(value) is not Instance:
                continue
            if is_tensor(value):
                if name in known.registered:
                    trainable = known.registered[name] and value.args[4:5] != (False,)
                    leaves[name] = tensor_of(value, file, trainable)
            elif (value.maker.module, value.maker.name) in classes:
                children[name] = value
            elif "PackedParams" in value.maker.name or holds_quantized(value):
                leaves[name] = packed(value, file)
        if not instance.fields and holds_quantized(instance):
            leaves["weight"] = Unread(QUANTIZED)
        attrs = known.constants | plain_attributes(instance.fields)
        others = {name: value for name, value in instance.fields.items() if name not in leaves}
        unsaved = tensor_attributes(others, file)
        return Parts(Module(instance.maker.name, attrs), leaves, children, unsaved)

    group = ModuleWalker(file, parts_of).flatten(root)
    frozen = not group.leaves
    if type(constants := load_zip(archive, "constants")) is tuple:
        limits.TENSORS.check(len(constants), file.path)
        for number, value in enumerate(constants):
            if is_tensor(value) and isinstance(tensor := tensor_of(value, file), Tensor):
                constant = Unread(FROZEN, len(tensor.shape), floats=(tensor,))
                # A lone constant is the limit of a clamp, or the fill of a mask.
                if frozen or tensor.size > 1:
                    (group.leaves if frozen else group.unsaved)[f"CONSTANTS.c{number}"] = constant
    return group


def _classes(archive: Archive) -> dict[tuple[str, str], ScriptClass]:
    folder = f"{archive.root_of('data.pkl')}code/"
    size = limits.Budget(limits.CODE_BYTES, archive.span.file.path)
    classes: dict[tuple[str, str], ScriptClass] = {}
    for name, member in archive.members.items():
        if name.startswith(folder) and name.endswith(".py"):
            size.spend(member.data.size)
            module = name[len(folder) : -len(".py")].replace("/", ".")
            code = member.data.read(0, member.data.size).decode(errors="replace")
            _, *pieces = CLASS.split(code)
            limits.MODULES.check(len(classes) + len(pieces) // 2, member.data.file.path)
            for kind, body in zip(pieces[::2], pieces[1::2], strict=True):
                classes[module, kind] = _parse_class(body, module.startswith("__torch__.torch.nn."))
    return classes


def _parse_class(body: str, stock: bool) -> ScriptClass:
    registered = {
        name: kind == "parameters"
        for kind, names in REGISTERED.findall(body)
        for name in names.split('"')[1::2]
    }
    texts = dict(CONSTANT.findall(body))
    if stock and not texts and (call := CALL.search(body)):
        arguments = ARGUMENT.findall(call[2].removesuffix(")"))
        texts = dict(zip(TRACED_ARGUMENTS[call[1]].split(), arguments, strict=False))
    constants = plain_attributes({name: _literal(text) for name, text in texts.items()})
    if constants.get("padding_idx") == -1:  # how the operator spells None
        del constants["padding_idx"]
    return ScriptClass(registered, constants)


def _literal(text: str) -> Any:
    """A number, a string or a tuple of them; None for any other expression."""
    if not text.startswith('"'):
        text = text.lower().replace("(", "[").replace(")", "]").replace(",]", "]")
        text = re.sub(r"\.(?!\d)", ".0", text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
