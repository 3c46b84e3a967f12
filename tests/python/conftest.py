import os

import pytest
import verbline

# In the lab this is an address with an RDMA device.
RDMA_IP = os.getenv("RDMA_IP")


@pytest.fixture(params=["rdma"] if RDMA_IP else ["shm", "tcp"])
def path(request):
    return request.param


@pytest.fixture
def anywhere():
    return f"{RDMA_IP or '127.0.0.1'}:0"


@pytest.fixture
def listener(path, anywhere):
    with verbline.listen(anywhere, paths=path) as made:
        yield made


@pytest.fixture
def pair(listener, path):
    ends = verbline.connect(listener.address), listener.accept()
    assert [end.path for end in ends] == [path, path]
    yield ends
    for end in ends:
        end.abort()
