import functools

import pytest

from tests.corpus.save_forms import save_forms


@pytest.fixture(scope="session")
def saved_form(tmp_path_factory):
    """The path of one of the corpus's forms, which is written when first asked for."""
    folder = tmp_path_factory.mktemp("forms")
    return functools.cache(lambda name: save_forms(folder, only=[name])[0])
