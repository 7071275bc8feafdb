import pytest

from tests.released.release import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """A release's folder. A test that takes this runs once for each release."""
    return request.param
