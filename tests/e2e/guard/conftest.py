import pytest

from tests.guarded import Lab


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)
