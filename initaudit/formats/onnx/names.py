"""What exporters leave behind about the source model: module paths, parameters, folded norms."""

import re

from initaudit.formats import limits
from initaudit.formats.onnx.wire import Message, Reader

_SCOPES = "pkg.torch.onnx.name_scopes"
_REWRITES = "pkg.onnxscript.rewriter.rule_name"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_GENERATED = re.compile(r"onnx::|/|_v_\d+$|val_\d+|\d+$")
#: Names that onnxruntime and tf2onnx give to a weight with a batch norm folded in.
_FOLDED = re.compile(r"ConvBnFusion_W|_fused_bn")


def _legacy_module(node_name: str) -> str:
    """``/layer1/layer1.0/conv1/Conv`` ran in ``layer1.0.conv1``: a number repeats its parent."""
    path: list[str] = []
    for scope in node_name.split("/")[1:-1]:
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join(path)


class Origin:
    """Reads one file's names and metadata."""

    def __init__(self, reader: Reader, model: Message) -> None:
        self._reader = reader
        self.from_torch: bool = model.get("producer_name") == "pytorch"
        signature = self._metadata(model["graph"], _SIGNATURE)
        #: The source's state dict, if the exporter recorded it: is each entry a parameter?
        self.state = {
            name: kind == "PARAMETER"
            for kind, name in re.findall(r"(PARAMETER|BUFFER) target='([^'\n]*)'", signature)
        }

    def _metadata(self, message: Message, key: str) -> str:
        """One entry of ``metadata_props``. The others hold stack traces, and stay undecoded."""
        start = bytes([10, len(key)]) + key.encode()
        for place in message.get("metadata_props", ()):
            if len(start) < place.stop - place.start <= limits.TEXT_BYTES.most and (
                self._reader.read(place.start, place.start + len(start)) == start
            ):
                return str(self._reader.decode("StringStringEntryProto", place).get("value", ""))
        return ""

    def module(self, node: Message) -> str:
        """The dotted path of the module that ran a node, or empty."""
        name = node.get("name", "")
        if name.startswith("/"):
            return _legacy_module(name)
        if "metadata_props" not in node:
            return ""
        # ['', 'layer1', 'layer1.0', 'layer1.0.conv1', 'conv2d'] ends with the op itself.
        scopes = self._metadata(node, _SCOPES).rsplit("', '", 2)
        return scopes[1] if len(scopes) == 3 else ""

    def is_generated(self, name: str) -> bool:
        """Whether the exporter made this name up, for a constant or for something it folded."""
        return name not in self.state if self.state else _GENERATED.match(name) is not None

    def has_folded_norm(self, node: Message, weight: str, bias: str) -> bool:
        """Whether a batch norm was merged into this layer."""
        if _FOLDED.search(weight) or "FuseBatchNormInto" in self._metadata(node, _REWRITES):
            return True
        # The legacy exporter renames both. Folding a weight norm leaves the bias as it was.
        renamed = [re.fullmatch(r"(onnx::Conv_)?\d+", name) for name in (weight, bias)]
        return node["op_type"] == "Conv" and self.from_torch and all(renamed)
