"""echo_server.py ADDRESS sends each client's messages back, with asyncio."""

import asyncio
import sys

import verbline


async def echo(conn: verbline.aio.Connection) -> None:
    try:
        async with conn:
            async for message in conn:
                await conn.send(message)
    except OSError as error:
        print(f"a client has gone: {error}", file=sys.stderr)


async def main(address: str) -> None:
    async with verbline.aio.listen(address) as listener, asyncio.TaskGroup() as tasks:
        print(f"listening on {listener.address}", file=sys.stderr)
        async for conn in listener:
            tasks.create_task(echo(conn))


asyncio.run(main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
