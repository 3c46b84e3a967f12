"""with_dask.py comm|job PROTOCOL SECONDS prints the arrays of 32 MiB that a comm moves in a second,
or the jobs that two workers do in one."""

import asyncio
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import dask.array
import numpy
from distributed import Client, LocalCluster, wait
from distributed.comm import connect, listen
from distributed.protocol import to_serialize

SIDE, CHUNK = 8192, 2048


def numbers() -> Any:
    return numpy.random.default_rng(0).random(4 << 20)


async def receive(protocol: str, pipe: Connection) -> None:
    async def handle(comm: Any) -> None:
        while (message := await comm.read()) != "end":
            last = message["array"]
            await comm.write("next")
        await comm.write(bool((last == numbers()).all()))
        await comm.close()
        done.set()

    done = asyncio.Event()
    async with listen(f"{protocol}://127.0.0.1", handle) as listener:
        pipe.send(listener.contact_address)
        await done.wait()


async def send(address: str, seconds: float) -> float:
    comm, array = await connect(address), numbers()
    comm.handshake_options["compression"] = None
    for length in (seconds / 5, seconds):
        began, count = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < length:
            await comm.write({"array": to_serialize(array)})
            await comm.read()
            count += 1
    await comm.write("end")
    assert await comm.read() is True
    await comm.close()
    return count / took


def comm_rate(protocol: str, seconds: float) -> float:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(receive(protocol, theirs))).start()
    return asyncio.run(send(ours.recv(), seconds))


def job_rate(protocol: str, seconds: float) -> float:
    def chunk(row: int, column: int) -> Any:
        """Each worker has half of the rows, so half of the chunks have to cross."""
        made = client.submit(numpy.full, (CHUNK, CHUNK), row * SIDE + column,
                             workers=[workers[2 * row // SIDE]])
        return dask.array.from_delayed(made, (CHUNK, CHUNK), int)

    dask.config.set({"distributed.comm.compression": None,
                     "distributed.scheduler.work-stealing": False})
    with (LocalCluster(protocol=f"{protocol}://", n_workers=2, threads_per_worker=1,
                       dashboard_address=None) as cluster, Client(cluster) as client):
        workers, starts = list(client.scheduler_info()["workers"]), range(0, SIDE, CHUNK)
        array = dask.array.block([[chunk(row, column) for column in starts] for row in starts])
        wait(client.futures_of(array))
        jobs = 0
        expected = 2 * CHUNK**2 * sum(row * SIDE + column for row in starts for column in starts)
        for length in (seconds / 5, seconds):
            began, count = time.perf_counter(), 0
            while (took := time.perf_counter() - began) < length:
                # Workers keep what they have fetched, so each job needs new chunks.
                fresh = array + (jobs := jobs + 1)
                total = (fresh + fresh.T).sum().compute(optimize_graph=False)
                assert total == expected + 2 * jobs * SIDE**2
                count += 1
        fetched = client.run(lambda dask_worker: sum(
            entry["total"] for entry in dask_worker.transfer_incoming_log))
        assert sum(fetched.values()) >= jobs * array.nbytes // 4
    return count / took


if __name__ == "__main__":
    print((comm_rate if sys.argv[1] == "comm" else job_rate)(sys.argv[2], float(sys.argv[3])))
