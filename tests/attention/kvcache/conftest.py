import pytest


@pytest.fixture(params=[None, 16], ids=["contiguous", "paged"])
def page_size(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "int4"])
def int4(request):
    return request.param
