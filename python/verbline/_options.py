"""Turns addresses and keywords into what the compiled layer takes."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import _core

Address = str | tuple[str, int]
PATHS = {"shm": 1, "rdma": 2, "tcp": 4}
OF_LOOP = ("no_helper", "spin_us", "pinned_budget", "reassembly_budget", "reassembly_timeout_ms")


class Options(NamedTuple):
    conn: dict[str, object]
    loop: tuple[tuple[str, object], ...]

    def open_loop(self, is_polled: bool) -> _core.Loop:
        options = dict(self.loop)
        return _core.open_loop(options, not options.pop("no_helper", False), is_polled)


class Keyring:
    """Up to four keys, for the option keyring. Dials use the first, and listeners accept any."""

    def __init__(self, *files: str | os.PathLike[str]) -> None:
        if not 1 <= len(files) <= 4:
            raise ValueError("a keyring takes from one to four key files")
        self._core = _core.open_keyring(*map(os.fsencode, files))

    def reload(self) -> None:
        """Read the files again. If one is bad, it raises an OSError and the old keys stay."""
        self._core.reload()


def address_text(address: Address) -> str:
    if not isinstance(address, tuple):
        return address
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def path_bits(paths: str | Iterable[str]) -> int:
    names = paths.replace(",", " ").split() if isinstance(paths, str) else paths
    try:
        return sum({PATHS[name.lower()] for name in names})
    except (KeyError, AttributeError, TypeError):
        raise ValueError(f"paths takes some of shm, rdma and tcp, not {paths!r}") from None


def convert(name: str, value: Any) -> object:
    if name == "paths":
        return path_bits(value)
    if isinstance(value, Keyring):
        return value._core
    if name == "data":
        return memoryview(value).tobytes()
    if name in ("networks", "users") and isinstance(value, list | tuple | set):
        value = ",".join(map(str, value))
    return os.fsencode(value) if isinstance(value, str | os.PathLike) else value


def read(keywords: dict[str, Any], timeout: float | None = None) -> Options:
    given = {name: convert(name, value) for name, value in keywords.items() if value is not None}
    if isinstance(given.get("key_file"), list | tuple) and "keyring" not in given:
        given["keyring"] = Keyring(*keywords["key_file"])._core
        del given["key_file"]
    if timeout is not None:
        if not timeout > 0 or "timeout_ms" in given:
            raise ValueError("timeout takes seconds above 0, in place of timeout_ms")
        given["timeout_ms"] = math.ceil(min(timeout * 1000, 2**31 - 1))
    loop = tuple((name, given.pop(name)) for name in OF_LOOP if name in given)
    return Options(given, loop)


def keygen(file: str | os.PathLike[str]) -> None:
    """Write a new key for the option key_file. It raises FileExistsError if there is one."""
    _core.keygen(os.fsencode(file))
