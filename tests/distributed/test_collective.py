"""The collective audit, in real worlds of two and three gloo processes on the loopback."""

import json
import subprocess
import sys

import pytest

from tests.gate.support import ROOT, environment


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    """What each rank saw, by case."""
    size, folder = request.param, tmp_path_factory.mktemp("world")
    env = environment(OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", "tests.distributed.world"]
    world = [
        subprocess.Popen([*command, str(rank), str(size), folder], env=env, cwd=ROOT)
        for rank in range(size)
    ]
    try:
        assert [process.wait(240) for process in world] == [0] * size
    finally:
        for process in world:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("wrapper", ["fsdp", "tensor_parallel", "ddp"])
def test_every_rank_gets_the_findings_of_the_unsharded_twin(ranks, wrapper):
    for seen in (rank[wrapper] for rank in ranks):
        assert seen["found"]["failing"] == seen["twin"]["failing"]
        assert {"low-rank", "scheme-mismatch"} <= {rule for rule, _ in seen["found"]["failing"]}
        assert seen["found"]["figures"] == pytest.approx(seen["twin"]["figures"], rel=1e-3)
        assert seen["sound"] == []


@pytest.mark.parametrize("wrapper", ["fsdp", "tensor_parallel", "ddp"])
def test_reinitialize_gives_the_weights_that_it_gives_the_twin(ranks, wrapper):
    assert all(rank[wrapper]["repaired"] and rank[wrapper]["same_weights"] for rank in ranks)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("repeated_rows", "repeated-shards"),
        ("repeated_columns", "repeated-shards"),
        ("unwritten", "unwritten-shards"),
        ("fan_of_a_shard", "wrong-fan"),
        ("diverged", "diverged-replicas"),
    ],
)
def test_shard_faults_are_found_and_repaired(ranks, name, rule):
    # Half of the fan-in gives the same std as a ReLU's gain applied twice.
    rules = [rule, "double-gain"] if (rule, len(ranks)) == ("wrong-fan", 2) else [rule]
    for found, repaired in (rank[name] for rank in ranks):
        assert found in [[[one, ["2.weight"]]] for one in rules]
        assert repaired


def test_a_model_that_has_run_and_its_state_dict(ranks):
    for model, state_dict, twin in (rank["after_a_forward_pass"] for rank in ranks):
        assert model == twin
        assert {rule for rule, _ in state_dict} == {rule for rule, _ in twin}


def test_a_sharded_model_is_compared_with_its_sharded_past(ranks):
    assert all(rank["compared"] == [["2.weight", "rescaled"]] for rank in ranks)


def test_only_the_first_rank_reads_files(ranks):
    assert all(rank["only_the_first_rank_has_the_settings"] for rank in ranks)


def test_an_unwrapped_model_is_audited_by_one_rank_alone(ranks):
    assert ranks[0]["unwrapped"]


def test_an_error_on_one_rank_reaches_all_and_the_next_audit_works(ranks):
    for message, ok in (rank["one_rank_raises"] for rank in ranks):
        assert message.startswith("rank 1: TypeError")
        assert ok


def test_a_silent_rank_is_waited_for_as_long_as_in_training(ranks):
    assert all(rank["patience"] == 120 for rank in ranks)


def test_a_rank_that_exits_hangs_nobody(ranks):
    assert all("a rank was lost" in rank["one_rank_exits"] for rank in [ranks[0], *ranks[2:]])


def test_the_monitor_reads_a_sharded_model_as_its_twin(ranks):
    for sharded, twin in (rank["monitor"] for rank in ranks):
        assert sharded[0] == pytest.approx(twin[0], rel=1e-3)
        assert sharded[1] == pytest.approx(twin[1], rel=1e-3)
        assert sharded[2] == twin[2]


def test_a_reading_under_ddp_takes_no_checksums(ranks):
    assert all(rank["monitor_under_ddp"] == [2, 0] for rank in ranks)
