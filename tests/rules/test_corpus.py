"""The quick part of the quality benchmark."""

import pytest

from tests.corpus import faults, networks
from tests.corpus.scoring import ORDINARY, failing, labels, traced

ROWS = labels()


@pytest.mark.parametrize("row", ROWS[::2], ids=lambda row: row["spec"])
def test_verdict_agrees_with_training(row):
    spec = row["spec"]
    found = failing(networks.build(spec), networks.example_input(spec))
    if row["outcome"] == "fails":
        assert found
    elif ORDINARY.fullmatch(spec):
        assert not found
    else:
        assert all(finding["severity"] == "warning" for finding in found)


@pytest.mark.parametrize("via", ["probe", "onnx", "state_dict"])
def test_other_routes_stop_failures_and_raise_no_false_error(via):
    for row in ROWS[3::14]:
        found = failing(networks.build(row["spec"]), networks.example_input(row["spec"]), via)
        if row["outcome"] == "fails":
            assert found, row
        else:
            assert all(finding["severity"] == "warning" for finding in found), row


@pytest.mark.parametrize("name", faults.CASES)
def test_fault_is_traced_and_its_twin_passes(name):
    case = faults.CASES[name]
    assert not failing(case.build(fixed=True, seed=1), case.example())
    if case.faulty and name not in faults.NEEDS_INTENT:
        assert traced(case, seed=1)
