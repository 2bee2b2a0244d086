"""``.pt2`` and TorchScript files: read, and probed without running anything hidden in them."""

import json
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace

from initaudit import formats
from initaudit.errors import ReadError, UsageError
from initaudit.model import ops
from initaudit.probe.files import probe_file
from initaudit.probe.inputs import parse_inputs
from initaudit.probe.live import read_module
from tests.probe import zoo
from tests.probe.helpers import ancestors, by_module, mlp, of_kind

pytestmark = pytest.mark.filterwarnings("ignore")


class Mixed(nn.Module):
    """Tied weights, a constant, a norm, attention, a branch and a symbolic batch."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 8), nn.Linear(8, 12)
        self.head.weight = self.table.weight
        self.norm, self.drop = nn.BatchNorm1d(5), nn.Dropout(0.25)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("factor", torch.full((8,), 2.0), persistent=False)

    def forward(self, ids):
        with torch.no_grad():
            factor = self.factor + 1
        x = self.drop(self.norm(self.table(ids) * factor)).relu_()
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(x.reshape(x.shape[0] * 5, 8))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    module, ids = Mixed().eval(), torch.randint(12, (4, 5))
    path = tmp_path_factory.mktemp("exported") / "mixed.pt2"
    shapes = {"ids": {0: torch.export.Dim.AUTO}}
    torch.export.save(torch.export.export(module, (ids,), dynamic_shapes=shapes), path)
    return module, ids, path


def rewritten(path, target, change):
    """A copy of an archive, with each member passed through ``change(name, data)``."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(target, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, change(name, source.read(name)))
    return target


def outline(graph):
    nodes = (graph.nodes[node] for node in sorted(ancestors(graph)))
    telling = (
        ops.Linear,
        ops.Conv,
        ops.Embedding,
        ops.Norm,
        ops.Function,
        ops.Attention,
        ops.Dropout,
    )
    return [(n.op, n.module, n.shape) for n in nodes if isinstance(n.op, telling)]


def test_an_export_in_eval_mode_reads_as_the_live_model_trains(exported):
    module, ids, path = exported
    model, live = formats.read(path), read_module(module, (ids,))
    assert outline(model.graph) == outline(live.graph)
    assert model.tensors.keys() == live.tensors.keys()
    assert all((t.read() == live.tensors[key].read()).all() for key, t in model.tensors.items())
    assert model.tensors["head.weight"].identity == model.tensors["table.weight"].identity
    assert model.modules["norm"].kind == "BatchNorm1d"


def test_an_export_is_probed_like_the_live_model(exported):
    module, ids, path = exported
    torch.manual_seed(0)
    live = by_module(read_module(module, (ids,), probe=True, device="cpu"))
    found = by_module(probe_file(formats.read(path), (ids,), "cpu"))
    for name in ("table", "norm", "attention", "head"):
        assert found[name][:4] == pytest.approx(live[name][:4], rel=1e-4, abs=1e-6)


def test_an_export_brings_its_own_input_shape(exported):
    model = formats.read(exported[2])
    assert probe_file(model).graph.nodes[0].shape == (4, 5)
    assert probe_file(model, parse_inputs(["ids=7x5:int64"])).graph.nodes[0].shape == (7, 5)
    with pytest.raises(UsageError, match=r"takes the inputs \['ids'\]"):
        probe_file(model, parse_inputs(["tokens=7x5:int64"]))


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x):
        x = self.norm(self.conv(x)).mean(-1)
        return self.head(torch.cond(x.sum() > -1e9, torch.relu, torch.tanh, (x,)))


def test_a_decomposed_export_with_a_branch(tmp_path):
    program = torch.export.export(Choosing().eval(), (torch.randn(8, 4, 6),))
    torch.export.save(program.run_decompositions(), tmp_path / "core.pt2")
    model = formats.read(tmp_path / "core.pt2")
    assert not of_kind(model.graph, ops.Opaque)
    assert [node.op.name for node in of_kind(model.graph, ops.Function)] == ["relu", "tanh"]
    assert by_module(probe_file(model))["norm"].rms == pytest.approx(1, abs=1e-3)


class Marker:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_pickles_and_guards_in_an_export_never_run(exported, tmp_path):
    marker = tmp_path / "ran"

    def plant(name, data):
        if name.endswith("models/model.json"):
            return json.dumps(json.loads(data) | {"guards_code": [f"open({str(marker)!r}, 'w')"]})
        return pickle.dumps(Marker(marker)) if "sample_inputs" in name else data

    model = formats.read(rewritten(exported[2], tmp_path / "planted.pt2", plant))
    assert probe_file(model).measurements.backward
    assert not marker.exists()


@pytest.mark.parametrize("target", ["torch.ops.aten.from_file.default", "torch.save", "os.getcwd"])
def test_an_export_may_only_compute(exported, tmp_path, target):
    def swap(_, data):
        return data.replace(b"torch.ops.aten.relu_.default", target.encode())

    model = formats.read(rewritten(exported[2], tmp_path / "other.pt2", swap))
    with pytest.raises(ReadError, match="does not run from a file"):
        probe_file(model)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    random=st.randoms(use_true_random=False), junk=st.sampled_from([None, -1, 10**30, "x", [], {}])
)
def test_a_damaged_program_is_read_or_refused(exported, random, junk):
    def damage(name, data):
        if not name.endswith(("models/model.json", "weights_config.json")) or random.random() < 0.4:
            return data
        item = root = json.loads(data)
        while isinstance(item, (dict, list)) and item and (item is root or random.random() < 0.9):
            keys = (
                [k for k in item if k != "metadata"] if isinstance(item, dict) else range(len(item))
            )
            parent, key = item, "graph_module" if "graph_module" in keys else random.choice(keys)
            item = parent[key]
        parent[key] = junk
        return json.dumps(root)

    path = rewritten(exported[2], exported[2].with_name("damaged.pt2"), damage)
    try:
        assert formats.read(path).graph.nodes
    except ReadError as error:
        assert "damaged.pt2" in str(error)


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_is_probed_in_training_mode(tmp_path, traced):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 3)
    module, x = nn.Sequential(*layers).eval(), 5 * torch.randn(6, 3, 4, 4)
    (trace(module, x) if traced else script(module)).save(tmp_path / "m.pt")
    found = probe_file(formats.read(tmp_path / "m.pt"), (x,), "cpu")
    live = read_module(module, (x,), probe=True, device="cpu")
    assert found.measurements.first_loss == pytest.approx(live.measurements.first_loss)
    for model in (found, live):
        conv = model.graph.nodes.index(of_kind(model.graph, ops.Conv)[0])
        assert model.measurements.nodes[conv + 2][:4] == pytest.approx(
            by_module(live)["0"][:4], rel=1e-4
        )


def test_torchscript_input_is_guessed(tmp_path):
    script(mlp()).save(tmp_path / "m.pt")
    assert probe_file(formats.read(tmp_path / "m.pt")).graph.nodes[0].shape == (64, 16)


class Restoring(nn.Linear):
    @torch.jit.export
    def __getstate__(self):
        return self.weight, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.weight, self.training = state


class Saving(nn.Linear):
    def forward(self, x):
        torch.save(x, "ran")
        return x


@pytest.mark.parametrize(("kind", "word"), [(Restoring, "__setstate__"), (Saving, "save")])
def test_torchscript_with_load_hooks_or_file_access_is_refused(tmp_path, monkeypatch, kind, word):
    monkeypatch.chdir(tmp_path)
    script(nn.Sequential(nn.Linear(4, 4), kind(4, 4))).save("m.pt")
    with pytest.raises(ReadError, match=f"uses {word}"):
        probe_file(formats.read(tmp_path / "m.pt"))
    assert not (tmp_path / "ran").exists()


def test_a_state_dict_asks_for_the_code(tmp_path):
    torch.save(zoo.build("branching")[0].state_dict(), tmp_path / "m.pt")
    with pytest.raises(UsageError, match="--model MODULE:CALLABLE"):
        probe_file(formats.read(tmp_path / "m.pt"))
