import functools

import pytest

from tests.images.models import save_vision_model


@pytest.fixture(scope="session")
def oracle_of(tmp_path_factory):
    """Each family's checkpoint is saved once. A test that changes one must copy it."""
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))
