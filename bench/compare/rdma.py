"""The part that needs an RDMA device, with the programs that run on nothing else.

Bulk goes from one registered buffer into another. Batched means VBL_MORE, and ib_send_bw may chain
16 SENDs to a doorbell. Soft-RoCE is always backed up, and messages that queue behind it leave
together, so there the unbatched rate is as high as the batched one. Its doorbell is slow, so the
loop polls it for up to 1 ms, which keeps the latency level with UCX's."""

import re
from dataclasses import replace
from functools import partial

from machines import Failed
from parts import BULK, Bench, Row
from programs import Case, Entrant, Length, Programs, Sample, find
from race import Result
from text import figure, spread, table

LAB_ADDRESS = "198.51.100.1"


def run_perftest(programs: Programs, case: Case, test: str, length: Length) -> Sample:
    port = programs.machines.next_port()
    ways = 2 if case.measure == "latency" else 1
    count = (length.count // ways // 16 + 1) * 16  # whole lists
    command = [*test.split(), "-d", programs.device, "-R", "-F", "-p", str(port),
               "-s", str(case.size), "-n", str(count)]
    output = programs.machines.run(command, [*command, programs.machines.address], port)
    row = rf"^ *{case.size}\s+{count}" + r"\s+([\d.]+)" * (4 if ways == 2 else 3)
    if ways == 2:
        p50, mean = find(row, output)[2:]
        return Sample(1e6 / mean, 2 * count, output.cpu_seconds, p50)
    mebibytes, millions = find(row, output)[1:]
    rate = mebibytes * (1 << 20) / case.size if case.size > 1024 else millions * 1e6
    return Sample(rate, count, output.cpu_seconds)


def perftest(programs: Programs, case: Case, test: str, *settings: str) -> list[Entrant]:
    return [Entrant(test, setting, case, partial(run_perftest, programs, case, f"{test} {setting}"))
            for setting in ("", *settings)]


def run_rstream(programs: Programs, case: Case, length: Length) -> Sample:
    """Each end sends -C messages in its turn, -I times over."""
    port, count = programs.machines.next_port(), length.count // 2 + 1
    each, turns = (1, count) if case.measure == "latency" else (count, 1)
    command = ["rstream", "-p", str(port), "-S", str(case.size), "-C", str(each), "-I", str(turns)]
    output = programs.machines.run(command, [*command, "-s", programs.machines.address], port)
    return Sample(1e6 / find(r"^custom .* ([\d.]+)$", output)[0], 2 * count, output.cpu_seconds)


def others(programs: Programs, case: Case) -> list[Entrant]:
    return [*programs.peers(case),
            Entrant("rstream", "", case, partial(run_rstream, programs, case))]


def rdma(bench: Bench) -> str:
    programs = bench.programs
    if not programs.device:
        raise Failed(f"{programs.interface} has no RDMA device")
    latency, rate = Case("rdma", "latency"), Case("rdma", "stream")
    bulk = replace(rate, size=BULK)
    send_bw = perftest(programs, rate, "ib_send_bw", "-l 16 -Q 16")
    send_lat = perftest(programs, latency, "ib_send_lat")
    write_bw = perftest(programs, bulk, "ib_write_bw", "-t 8")
    rows = [Row("latency", latency, others(programs, latency) + send_lat, 1, "UCX"),
            Row("rate", rate, others(programs, rate)),
            Row("rate, batched", replace(rate, batch=True), send_bw, 10, "ib_send_bw"),
            Row("bulk, registered", bulk, others(programs, bulk) + write_bw, 0.9, "ib_write_bw")]
    lines = []
    for row in rows:
        row.rivals = [rival for rival in row.rivals
                      if re.search(bench.only, f"rdma {row.label} {rival.program}")]
        if not row.rivals:
            continue
        result = bench.measure(row)
        ran = {rival.entrant.program for rival in result.rivals}
        if row.yardstick in {rival.program for rival in row.rivals} - ran:
            bench.missed.append(f"rdma {row.label}, for {row.yardstick} did not run")
        for rival in result.rivals:
            pair = Result(result.ours, [rival])
            ours = [row.label, figure(result.ours)] if rival is result.rivals[0] else ["", ""]
            verdict = bench.verdict(row, pair) if rival.entrant.program == row.yardstick else ""
            lines.append([*ours, rival.name, figure(rival), spread(pair.ratios()), verdict])
    title = "measure, emulated" if programs.is_emulated else "measure"
    return table([title, "verbline", "beside", "its figure", "ratio", "target"], lines)
