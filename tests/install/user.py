"""Uses an installed Python package, which must not need NumPy or Dask for that."""

import sys
from importlib.metadata import entry_points

import verbline

with verbline.listen("127.0.0.1:0") as listener, verbline.connect(listener.address) as conn:
    conn.send(b"a message")
    with listener.accept() as peer, verbline.connect(listener.address, paths="rdma,tcp") as other:
        print(verbline.__version__, conn.path, peer.recv().decode(),
              entry_points(group="distributed.comm.backends")["verbline"].value,
              other.info().why_not_rdma)
assert not {"numpy", "distributed"} & set(sys.modules)
