import functools

import pytest

from tests.engine.speculation.pairs import RECIPES, make_pair


@pytest.fixture(scope="package")
def pairs(tmp_path_factory):
    """From a recipe's name to its pair."""
    return functools.cache(lambda name: make_pair(tmp_path_factory.mktemp("pair"), **RECIPES[name]))
