import pytest
import torch as th

th.set_num_threads(1)


@pytest.fixture(params=["fused", "torch"])
def engine(request):
    return request.param
