import pytest


@pytest.fixture(autouse=True)
def always_on_kernels(kernels_at_any_size):
    pass
