"""The part for verbline/call.h. bench/calls/ has its programs.

A client and a server have one thread each, and each body is sent back. The layer's client has a
deadline and a helper thread, and the loop of bare messages has neither. On shared memory half of
what the layer adds is the helper thread's lock and copy, so that ratio depends on whether the two
cores share a cache. One large call at a time on TCP is as quick as bare messages: half of its time
goes to the kernel's copies and to clearing new pages, and the two ends cannot overlap."""

import re

from paired import Program, rate_from, row
from parts import Bench
from text import PATH_NAMES, size_name, table


def calls(bench: Bench) -> str:
    def program(name: str, *words: object) -> Program:
        return rate_from(bench.programs.build / "bench" / name, *words, bench.seconds)

    rows = []
    for size, depths, targets in [(64, (1, 32), (5, 20)), (1 << 20, (1, 4), (2, 2))]:
        for (path, theirs), target in zip([("tcp", "tcp"), ("shm", "unix")], targets):
            rows += [(f"{size_name(size)}, {PATH_NAMES[path]}, {depth} in flight",
                      program("calls", "call", path, size, depth),
                      f"gRPC, {'TCP' if theirs == 'tcp' else 'Unix socket'}",
                      program("grpc", theirs, size, depth), float(target), "calls/s", 1.0)
                     for depth in depths]
    rows += [(f"64 B round trip, {PATH_NAMES[path]}", program("calls", "call", path, 64, 1),
              "bare messages", program("calls", "bare", path, 64, 1), 1.15, "µs", 1e6)
             for path in ("tcp", "shm")]
    return table(["measure", "verbline", "beside", "its figure", "ratio", "target"],
                 [row(bench, *each) for each in rows
                  if re.search(bench.only, f"{each[0]} {each[2]}")])
