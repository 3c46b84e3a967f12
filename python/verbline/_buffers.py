"""Turns a program's objects into views of plain bytes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from . import _core


def view_of(data: Any) -> memoryview:
    # NumPy offers no buffer for dates and times.
    if getattr(getattr(data, "dtype", None), "kind", None) in ("m", "M"):
        data = data.view("i8")
    view = memoryview(data)
    if "O" in view.format and "O" in re.sub(":.*?:", "", view.format):
        raise TypeError("the buffer holds Python objects, whose addresses mean nothing to a peer")
    return view


def readable(data: Any) -> bytes | memoryview:
    """Its bytes in C order. They are copied only if they do not lie so."""
    try:
        view = view_of(data)
    except TypeError:
        if not hasattr(data, "__array__"):
            raise
        view = view_of(data.__array__())
    return view if view.c_contiguous else view.tobytes()


def in_place(data: Any) -> memoryview:
    """Its own memory. What __array__ gives may be a copy, so that does not do."""
    try:
        view = view_of(data)
    except TypeError as error:
        if hasattr(data, "numpy"):
            error.add_note("For a CPU tensor, pass tensor.numpy().")
        raise
    if not view.c_contiguous:
        raise ValueError("the buffer is not contiguous in C order")
    return view


def writable(data: Any) -> memoryview:
    view = in_place(data)
    if view.readonly:
        raise TypeError("the buffer is read-only")
    return view


def release(view: bytes | memoryview) -> None:
    """A traceback would keep the view, and so stop a handler from resizing or closing its owner."""
    if isinstance(view, memoryview):
        with suppress(BufferError):
            view.release()


def with_flags(messages: Iterable[Any]) -> Iterator[tuple[bytes | memoryview, int]]:
    """A message may wait for the next only if that is at hand, which a generator's is not."""
    last = len(messages) - 1 if isinstance(messages, list | tuple) else 0
    for index, data in enumerate(messages):
        yield data if type(data) is bytes else readable(data), _core.MORE if index < last else 0
