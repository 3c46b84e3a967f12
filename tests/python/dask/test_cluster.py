import asyncio
import subprocess
import sys
import traceback
from contextlib import ExitStack

import dask
import job
import pytest
import verbline
from distributed import Client, LocalCluster, Scheduler, Security, Worker
from helpers import MIB, Proxy

QUIET = {"dashboard_address": None}


def test_a_local_cluster():
    with LocalCluster(protocol="verbline://", n_workers=2, **QUIET) as cluster:
        assert cluster.scheduler_address.startswith("verbline://127.0.0.1:")
        with Client(cluster) as client:
            job.check(client, "shm")


def test_a_cluster_that_is_left_open_closes_at_the_exit():
    source = """if True:
        import atexit
        atexit.register(lambda: print(cluster.status.name))
        from distributed import Client, LocalCluster
        cluster = LocalCluster(protocol="verbline://", n_workers=1, dashboard_address=None)
        assert Client(cluster).submit(abs, -1).result() == 1"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "closed\n") and "Traceback" not in done.stderr


def test_the_commands():
    def start(stack, *words):
        process = stack.enter_context(subprocess.Popen(
            [sys.executable, "-m", "dask", *words, "--no-dashboard"], stderr=subprocess.DEVNULL))
        stack.callback(process.kill)

    with ExitStack() as stack:
        start(stack, "scheduler", "--protocol", "verbline", "--port", "3223")
        for _ in range(2):
            start(stack, "worker", "verbline://127.0.0.1:3223", "--no-nanny")
        with Client("verbline://127.0.0.1:3223", timeout=60) as client:
            job.check(client, "shm")


def test_a_cluster_that_requires_encryption(tmp_path):
    def cluster():
        return LocalCluster(protocol="verbline://", n_workers=1, processes=False,
                            security=Security.temporary(), **QUIET)

    with pytest.raises(RuntimeError) as caught:
        cluster()
    assert "encryption required" in "".join(traceback.format_exception(caught.value))
    verbline.keygen(tmp_path / "key")
    with dask.config.set({"distributed.comm.verbline.key-file": str(tmp_path / "key")}):
        with cluster() as made, Client(made) as client:
            assert client.submit(abs, -1).result() == 1
            assert client.scheduler_comm.comm.connection.info().encrypted


def test_a_job_goes_on_through_resets():
    """A worker that had lost a connection would be removed, and the scattered arrays with it."""
    def work(address):
        with Client(address) as client:
            job.check(client, "tcp")

    async def run(stack):
        proxies = [stack.enter_context(Proxy(port, budget))
                   for port, budget in [(3224, 4000), (3225, MIB), (3226, MIB)]]
        front, *workers = ["verbline://" + proxy.address for proxy in proxies]
        async with (Scheduler(protocol="verbline", host="127.0.0.1", port=3224, **QUIET),
                    Worker(front, port=3225, contact_address=workers[0], **QUIET),
                    Worker(front, port=3226, contact_address=workers[1], **QUIET)):
            await asyncio.to_thread(work, front)
        return [proxy.resets for proxy in proxies]

    with dask.config.set({"distributed.comm.verbline.paths": "tcp"}), ExitStack() as stack:
        assert min(asyncio.run(run(stack))) >= 3
