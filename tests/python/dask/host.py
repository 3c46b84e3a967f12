"""host.py a|b SCHEDULER is one lab host's part of a cluster, in one process. B runs the job."""

import asyncio
import sys
from contextlib import AsyncExitStack

import job
from distributed import Client, Scheduler, Worker


def work(address):
    with Client(address) as client:
        job.check(client, "rdma", 400)


async def main(name, address):
    async with AsyncExitStack() as stack:
        if name == "a":
            scheduler = Scheduler(host=address, dashboard_address=None)
            await stack.enter_async_context(scheduler)
        host = f"198.51.100.{1 if name == 'a' else 2}"
        await stack.enter_async_context(Worker(address, host=host, dashboard_address=None))
        if name == "b":
            return await asyncio.to_thread(work, address)
        for count in (2, 1):
            while len(scheduler.workers) != count:
                await asyncio.sleep(0.2)


asyncio.run(main(*sys.argv[1:]))
