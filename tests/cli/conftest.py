import pytest


@pytest.fixture(scope="session", autouse=True)
def _remembering(remembered_results):
    pass
