# Reads a callgrind profile, and holds it and the workload's own tally to the limits.
# bench/compare/stored.py makes a table of the line that says "per message".
function check(test, good, figures) {
    print good ? "ok " name "/" test : "FAIL " name "/" test ": " figures
    failed += !good
}

/^events:/ { for (i = 2; i <= NF; i++) column[$i] = i }
/^summary:/ { split($0, total) } # "totals" keeps some costs from before the zeroing
/^ob=/ { ours = $0 ~ /\/counts$/ }
/^fn=/ { fn = substr($0, 4) }
/^calls=/ { getline; next } # the cost of a call, which its function lists again
/^[0-9+*-]/ && $2 > 0 && !ours && fn !~ /memcpy|memmove|epoll_pwait/ && !seen[fn]++ {
    foreign = foreign " " fn
}

END {
    split(limits, limit)
    split(tally, count)
    messages = count[1]
    microseconds = count[2]
    doorbells = count[3] / messages
    completions = count[4] / messages
    clock_reads = count[5] / messages
    epoll_calls = count[6]
    instructions = total[column["Ir"]] / messages
    system_calls = total[column["sysCount"]] + 0
    atomics = total[column["Ge"]] + 0
    printf "%s, per message: %.1f instructions, %.3f doorbells, %.3f send completions, ",
        name, instructions, doorbells, completions
    printf "%.3f clock reads, %.4f calls of epoll\n", clock_reads, epoll_calls / messages

    # So few that the messages cannot have been copied would mean that nothing was counted.
    check("instructions", instructions > 20 && instructions <= limit[1], instructions)
    check("doorbells", doorbells >= limit[2] && doorbells <= limit[3], doorbells)
    check("send_completions", completions <= 0.1, completions)
    check("clock_reads", clock_reads <= limit[4], clock_reads)
    # Each of the two loops asks epoll about its other descriptors, by the clock.
    check("no_system_call_but_epoll_every_50_us",
        system_calls == epoll_calls && epoll_calls <= 2 * microseconds / 50,
        system_calls " in " microseconds " us, of which " epoll_calls " to epoll")
    check("no_allocation_or_lock", !atomics && foreign == "", atomics " atomics; calls to" foreign)
    exit failed > 0
}
