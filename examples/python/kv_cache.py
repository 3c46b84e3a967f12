"""Moves a request's KV cache from the process that prefills it to the one that decodes.

    kv_cache.py prefill ADDRESS
    kv_cache.py decode ADDRESS

Each keeps its cache in pages, and a request has whichever pages were free. The prefill process
grants its whole cache once and names the pages. The decode process reads them all in one batch.
"""

import json
import sys
import time
import zlib

import numpy

import verbline

LAYERS, PAGES, PAGE_BYTES, REQUEST_PAGES = 16, 512, 16384, 256
cache = verbline.empty((LAYERS, PAGES, PAGE_BYTES // 2), numpy.float16)
pages = numpy.random.default_rng().choice(PAGES, REQUEST_PAGES, replace=False)


def offsets(of_pages: list[int]) -> "numpy.typing.NDArray[numpy.int64]":
    """Where those pages start, in each layer."""
    return numpy.add.outer(numpy.arange(LAYERS) * PAGES, of_pages).ravel() * PAGE_BYTES


def checksum() -> int:
    return zlib.crc32(cache[:, pages].tobytes())


def prefill(address: str) -> None:
    with verbline.listen(address) as listener:
        print(f"listening on {listener.address}", file=sys.stderr)
        cache[:, pages] = numpy.random.default_rng().random(cache[:, pages].shape, numpy.float32)
        with listener.accept() as conn, conn.grant(cache, "r") as grant:
            request = {"handle": grant.handle, "pages": pages.tolist(), "checksum": checksum()}
            conn.send(json.dumps(request).encode())
            conn.recv()  # The pages can now be used again.


def decode(address: str) -> None:
    with verbline.connect(address) as conn:
        request = json.loads(conn.recv() or sys.exit("the prefill process has gone"))
        began = time.perf_counter()
        conn.read(cache, request["handle"], local=offsets(pages.tolist()),
                  remote=offsets(request["pages"]), size=PAGE_BYTES, timeout=60)
        took = time.perf_counter() - began
        conn.send(b"done")
    if checksum() != request["checksum"]:
        sys.exit("the pages differ")
    print(f"{LAYERS * REQUEST_PAGES} pages came intact via {conn.path} in {took * 1000:.0f} ms")


if len(sys.argv) != 3 or sys.argv[1] not in ("prefill", "decode"):
    sys.exit(__doc__)
(prefill if sys.argv[1] == "prefill" else decode)(sys.argv[2])
