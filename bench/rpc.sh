#!/usr/bin/env bash
# Small RPC calls on libverbline-rpc, beside libtirpc's own TCP transport on loopback.
#
#   bench/rpc.sh [BUILD_DIR]
#
# Every server is the same dispatcher under svc_run. Each round runs all the measures back to back,
# and the result is the median of the rounds' ratios. libtirpc's client has one call in flight, and
# gets the better of two placements: beside its server on core 0, or on core 1, where ours always
# is. The status is 1 if a median misses its target.
#
# Settings: ROUNDS (5), SECONDS_EACH (1).
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C

bench=${1:-build}/tests/rpc/rpc_bench
rounds=${ROUNDS:-5} seconds=${SECONDS_EACH:-1}

die() {
    echo "rpc.sh: $*" >&2
    exit 2
}

# Prints calls per second.
# measure SERVER CLIENT [CORE]
measure() (
    : >"$work/server"
    taskset -c 0 "$bench" serve "$1" 2>"$work/server" &
    server=$!
    trap 'kill "$server" 2>/dev/null || :; wait' EXIT
    until grep -q '^listening on' "$work/server"; do
        kill -0 "$server" 2>/dev/null || die "the server did not start: $(cat "$work/server")"
        sleep 0.02
    done
    taskset -c "${3:-1}" "$bench" "$2" "$(sed -n 's/^listening on //p' "$work/server")" "$seconds"
)

round() {
    local apart together shm tcp pipelined
    apart=$(measure libtirpc call-libtirpc)
    together=$(measure libtirpc call-libtirpc 0)
    shm=$(measure "shm://verbline-rpc-bench-$$" call)
    tcp=$(measure tcp://127.0.0.1:0 call)
    pipelined=$(measure tcp://127.0.0.1:0 pipeline)
    echo "$((apart > together ? apart : together)) $shm $tcp $pipelined" >>"$work/rounds"
    echo "libtirpc $apart/s, on one core $together/s; shm $shm/s, tcp $tcp/s, pipelined $pipelined/s" >&2
}

# Prints the median, the least and the greatest of an awk expression over the rounds.
spread() {
    awk "{ printf \"%.6f\\n\", $1 }" "$work/rounds" | sort -g |
        awk '{ v[NR] = $1 }
             END { median = (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2
                   printf "%f %f %f\n", median, v[1], v[NR] }'
}

# row LABEL COLUMN TARGET
row() {
    local ours theirs ratio least most verdict=met
    read -r ours _ < <(spread "\$$2")
    read -r theirs _ < <(spread "\$1")
    read -r ratio least most < <(spread "\$$2 / \$1")
    awk "BEGIN { exit !($ratio >= $3) }" || verdict=MISSED status=1
    printf '%-20s %9.0f %9.0f %7.2f %7.2f to %-7.2f >= %s %s\n' \
        "$1" "$ours" "$theirs" "$ratio" "$least" "$most" "$3" $verdict
}

[ -x "$bench" ] || die "there is no $bench; build first, or name the build folder"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for ((i = 0; i < rounds; i++)); do round; done

status=0
processor=$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)
echo "libtirpc $(pkg-config --modversion libtirpc), $rounds rounds of $seconds s, $processor"
printf '%-20s %9s %9s %7s %-18s %s\n' 'calls per second' verbline libtirpc ratio '   spread' target
row 'shm, one at a time' 2 3
row 'tcp, one at a time' 3 1
row 'tcp, 32 in flight' 4 5
exit $status
