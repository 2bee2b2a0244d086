"""A quick, seeded run of the fuzzer."""

import pytest

from tests.formats.seeds import save_seeds
from tests.fuzz import PARSERS, run_case


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_files_are_audited_or_refused(tmp_path, parser):
    save_seeds(tmp_path / "seeds", [parser])
    outcomes = {run_case(parser, case, tmp_path / "seeds", tmp_path / "case") for case in range(80)}
    assert outcomes == {"audited", "refused"}
