"""Transposes and sums on two workers, and checks the result and the path between them."""

import dask.array
import numpy


def paths_between_workers(dask_worker):
    workers = [address for address in dask_worker.rpc.available
               if address != dask_worker.scheduler.address]
    return {comm.extra_info["path"] for address in workers
            for comm in dask_worker.rpc.available[address] if not comm.closed()}


def check(client, path, side=2000):
    client.wait_for_workers(2)
    whole = numpy.random.default_rng(1).integers(0, 1000, (side, side))
    half, workers = side // 2, list(client.scheduler_info()["workers"])
    rows = [dask.array.from_delayed(client.scatter(part, workers=[worker]), part.shape, part.dtype)
            for part, worker in zip((whole[:half], whole[half:]), workers)]
    array = dask.array.concatenate(rows).rechunk(half // 2)
    assert numpy.array_equal((array + array.T).sum(axis=0).compute(), (whole + whole.T).sum(axis=0))
    assert set().union(*client.run(paths_between_workers).values()) == {path}
