import pytest
from arviz_base import rc_context


@pytest.fixture(autouse=True)
def own_rc_params():
    """Whatever a test does to ArviZ's settings, the plug-in included, ends with it."""
    with rc_context():
        yield
