"""Dask's own checks of a comm, which it runs for each of its protocols, and then ours."""

import asyncio
import weakref

import dask
import numpy
import pytest
import verbline
from distributed.comm import CommClosedError, connect, get_local_address_for, listen
from distributed.comm.core import FatalCommClosedError
from distributed.comm.tests import test_comms as theirs
from distributed.protocol import to_serialize
from distributed.utils_test import gen_test

HERE = "verbline://127.0.0.1"


@pytest.mark.parametrize("check, address", [
    *(("client_server", address) for address in (HERE, HERE + ":3221", "verbline://[::1]")),
    *(("many_listeners", address) for address in (HERE, "verbline://0.0.0.0", "verbline://")),
    ("connect_timeout", HERE + ":44444"), ("comm_closed_implicit", HERE),
    ("comm_closed_explicit", HERE), ("deserialize", "verbline://"),
    ("deserialize_roundtrip", "verbline://"), ("deserialize_eoferror", "verbline://")])
@gen_test()
async def test_dasks(check, address):
    await getattr(theirs, f"check_{check}")(address)


@pytest.mark.parametrize("address, port", [("verbline://", None), ("verbline://:3222", 3222),
                                           ("verbline://0.0.0.0", None)])
@gen_test()
async def test_dasks_client_server_on_every_address(address, port):
    await theirs.check_client_server(address, theirs.tcp_eq("0.0.0.0", port),
                                     theirs.tcp_eq(theirs.EXTERNAL_IP4, port))


@pytest.mark.parametrize("check", ["repr", "addresses"])
@gen_test()
async def test_dasks_of_a_pair(check):
    await getattr(theirs, f"check_{check}")(*await theirs.get_comm_pair("verbline://"))


def test_addresses_are_as_tcps():
    assert get_local_address_for("verbline://127.0.0.1:80") == HERE


@pytest.mark.parametrize("options", [{}, {"paths": "tcp", "max-message": "100KiB"}])
@gen_test()
async def test_frames_of_every_size_arrive_and_can_be_changed(options):
    with dask.config.set({"distributed.comm.verbline": options}):
        a, b = await theirs.get_comm_pair(HERE)
    assert a.extra_info["path"] == options.get("paths", "shm")
    sizes = [0, 5, 8191, 8192, 70000, 9, 10_000_000, 3] + [4000] * 50
    arrays = [numpy.random.default_rng(size).random(size) for size in sizes]
    await asyncio.gather(a.write({"arrays": list(map(to_serialize, arrays))}), a.write("other"))
    expected = [array.copy() for array in arrays]

    async def close_and_change():
        await a.close()
        arrays[6][:] = 0

    closing = asyncio.create_task(close_and_change())
    await asyncio.sleep(0.05)
    got = sorted([await b.read(), await b.read()], key=len)[0]["arrays"]
    await closing
    assert all(numpy.array_equal(*both) and both[0].flags.writeable
               for both in zip(got, expected, strict=True))
    with pytest.raises(CommClosedError):
        await b.read()


@gen_test()
async def test_it_knows_that_the_peer_has_closed_without_a_read():
    a, b = await theirs.get_comm_pair(HERE)
    assert not b.closed()
    await a.close()
    while not b.closed():
        await asyncio.sleep(0.005)
    await b.close()


@pytest.mark.parametrize("junk", [b"", b"\xff" * 8, b"\1" + bytes(9)])
@gen_test()
async def test_junk_never_reaches_the_handler(junk):
    handled = []
    async with listen(HERE, handled.append) as listener:
        async with verbline.aio.connect(listener.get_host_port()) as stranger:
            await stranger.send(junk)
            with pytest.raises(ConnectionResetError):
                while await stranger.recv():
                    pass
    assert not handled


@gen_test()
async def test_required_encryption_takes_a_key(tmp_path):
    required = {"require_encryption": True}
    with pytest.raises(RuntimeError, match="encryption required.*key-file"):
        listen(HERE, print, **required)
    with pytest.raises(RuntimeError, match="encryption required"):
        await connect(HERE + ":44444", **required)
    verbline.keygen(key := tmp_path / "key")
    with dask.config.set({"distributed.comm.verbline": {"key-file": key, "trust-network": True}}):
        for end in await theirs.get_comm_pair(HERE, required, required):
            assert end.connection.info().encrypted
            await end.close()
        listener = await listen(HERE, print, **required)
    with pytest.raises(FatalCommClosedError, match="key"):
        await connect(listener.contact_address)
    listener.stop()


@gen_test()
async def test_memory_is_used_again_only_once_nothing_has_it(monkeypatch):
    async def move(value):
        await a.write({"array": to_serialize(numpy.full(100_000, value))})
        return (await b.read())["array"]

    monkeypatch.setattr("verbline.dask.KEPT_FOR", 600)
    a, b = await theirs.get_comm_pair(HERE)
    kept = [(await move(0))[5:9], memoryview(await move(1)), await move(2)]
    await move(3)
    memory = weakref.ref(b._buffers.recent[-1])
    assert numpy.shares_memory(await move(4), memory())
    assert [set(numpy.asarray(each)) for each in kept] == [{0}, {1}, {2}]
    monkeypatch.setattr("verbline.dask.KEPT_FOR", 0)
    await move(5)
    while memory() is not None:
        await asyncio.sleep(0.005)
    await a.close()
    await b.close()
