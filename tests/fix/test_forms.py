"""Every form of one network gets one verdict, and its repaired copy works in its own library."""

import zipfile

import onnx
import onnxruntime
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.jit._serialization import load as load_script

import initaudit
from initaudit import formats
from initaudit.cli.command import run
from tests.corpus import save_forms

WRAPPERS = {
    "weight_norm.pt": torch.nn.utils.parametrizations.weight_norm,
    "weight_norm_legacy.pt": torch.nn.utils.weight_norm,
    "pruned.pt": lambda layer: torch.nn.utils.prune.identity(layer, "weight"),
}


def load_weights(path):
    if path.name.startswith("distributed"):
        state = {"model": save_forms.build_model().state_dict()}
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return state["model"]
    if path.is_dir() or path.suffix == ".safetensors":
        files = path.glob("*.safetensors") if path.is_dir() else [path]
        return {key: value for file in files for key, value in load_file(file).items()}
    mappable = zipfile.is_zipfile(path) and "deflated" not in path.name
    loaded = torch.load(path, weights_only=False, mmap=mappable)
    for key in ("state_dict", "ema"):
        loaded = loaded.get(key, loaded) if isinstance(loaded, dict) else loaded
    return loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded


def logits(form, path):
    example = save_forms.example_input()
    if zipfile.is_zipfile(path) and form != "no_crc.pt":
        assert zipfile.ZipFile(path).testzip() is None
    if path.suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        return torch.tensor(session.run(None, {session.get_inputs()[0].name: example.numpy()})[0])
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(example)
    if form.startswith("torchscript"):
        return load_script(path)(example)
    model = save_forms.build_model()
    for layer in save_forms.weight_layers(model) if form in WRAPPERS else ():
        WRAPPERS[form](layer)
    prefix = {"data_parallel.pt": "module.", "lightning_style.ckpt": "model."}.get(
        form, "_orig_mod."
    )
    model.load_state_dict({k.removeprefix(prefix): v for k, v in load_weights(path).items()})
    return model(example)


@pytest.mark.parametrize("form", save_forms.FORMS)
def test_form(form, tmp_path):
    (healthy,) = save_forms.save_forms(tmp_path / "he", healthy=True, only=[form])
    assert initaudit.audit(healthy).ok
    (path,) = save_forms.save_forms(tmp_path, only=[form])
    failing = [f.rule for f in initaudit.audit(path).findings if str(f.severity) != "note"]
    assert failing == ["scheme-mismatch"]

    assert run([str(path), "--fix", "--activation", "relu"]) == 0
    before = formats.read(path)
    copy = formats.default_destination(before)
    assert initaudit.audit(copy).ok
    assert logits(form, path).std() < 0.01 < 0.1 < logits(form, copy).std() < 10
    after = formats.read(copy)
    for name, tensor in (before.tensors | before.extras).items():
        if "bias" in name or "head" in name or "optimizer" in name:
            assert tensor.read().tobytes() == (after.tensors | after.extras)[name].read().tobytes()
