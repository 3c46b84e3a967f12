"""batch.py RANGES SIZE SECONDS prints how many scattered ranges a second it reads from another
process, as `verbline bench read` does."""

import os
import sys
import time

import numpy

import verbline

count, size, seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
address, (ready, say_ready) = f"shm://bench-{os.getpid()}", os.pipe()
owns = not os.fork()
memory = verbline.empty((count, size), "u1")
memory[:] = (numpy.arange(count) * owns).astype("u1")[:, None]

if owns:
    with verbline.listen(address) as listener:
        os.write(say_ready, b".")
        with listener.accept() as conn:
            conn.send(b"%d" % conn.grant(memory).handle)
            conn.recv()
    sys.exit()

os.read(ready, 1)
offsets = numpy.random.default_rng(0).permutation(count) * size
with verbline.connect(address) as conn, verbline.register(memory) as region:
    handle = int(conn.recv() or 0)
    for length in (seconds / 5, seconds):
        began, batches = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < length:
            conn.read(region, handle, local=offsets, remote=offsets, size=size)
            batches += 1
os.wait()
assert (memory == numpy.arange(count).astype("u1")[:, None]).all()
print(batches * count / took)
