from functools import cache

import pytest
from replies import Model


@pytest.fixture(scope="session")
def model_for(tmp_path_factory):
    return cache(lambda name: Model(tmp_path_factory.mktemp("replies"), name))
