import pytest


@pytest.fixture(scope="module")
def model(shallow_model):
    """Nothing here turns on a model's depth, or on its loading."""
    return shallow_model
