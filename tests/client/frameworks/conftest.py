import pytest

pytest.register_assert_rewrite("tests.client.frameworks.skip_and_resume")
