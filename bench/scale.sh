#!/usr/bin/env bash
# Measures what idle connections cost, in memory and in one busy connection's rate. On RDMA it also
# runs `verbline bench connect` beside rdma-core's cmtime.
#
#   bench/scale.sh [BUILD_DIR [PART...]]
#
# The parts are tcp and shm (the default), and rdma and connect, which need RDMA_IP:
#
#   tools/lab 'RDMA_IP=198.51.100.1 bench/scale.sh build rdma connect'
#
# Each round runs all cases back to back, and a ratio is the median of the rounds' own. Servers run
# on core 0 and clients on core 1. The status is 1 if a figure misses its target.
#
# Settings: ROUNDS (5), SECONDS_EACH (3: longer than liveness checks are apart), CMTIME_PORT (7480).
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C

verbline=${1:-build}/verbline
parts=(tcp shm)
[ $# -lt 2 ] || parts=("${@:2}")
rounds=${ROUNDS:-5} seconds=${SECONDS_EACH:-3} cmtime_port=${CMTIME_PORT:-7480}
status=0

die() {
    echo "scale.sh: $*" >&2
    exit 2
}

# await FILE PATTERN PID
await() {
    until grep -q "$2" "$1"; do
        kill -0 "$3" 2>/dev/null || grep -q "$2" "$1" || die "$(tail -n 3 "$1")"
        sleep 0.05
    done
}

# Starts a server, which ends with the calling subshell, and sets $server and $address.
# serve PATH OPTION...
serve() {
    case $1 in
    tcp) address=tcp://127.0.0.1:0 ;;
    shm) address=shm://verbline-scale-$$ ;;
    rdma) address=rdma://$RDMA_IP:0 ;;
    esac
    : >"$work/server"
    "$verbline" bench serve "$address" "${@:2}" >"$work/server" 2>&1 &
    server=$!
    trap 'jobs -p | xargs -r kill 2>/dev/null || :; wait' EXIT
    await "$work/server" '^listening on' $server
    address=$(sed -n 's/^listening on //p' "$work/server")
}

# figure JSON_KEY BENCH_ARGUMENT...
figure() {
    "$verbline" bench "${@:2}" "$address" --time "$seconds" --timeout 30s --json \
        >"$work/client" 2>&1 || die "$(tail -n 3 "$work/client")"
    ! grep -q 'lost the' "$work/client" || die "$(grep -m 1 'lost the' "$work/client")"
    sed -n "s/.*\"$1\": \([0-9.]*\).*/\1/p" "$work/client"
}

# Prints the KiB that the server and the client have resident, and then those that they have pinned.
# memory PATH IDLE
memory() (
    serve "$1"
    : >"$work/client"
    "$verbline" bench latency "$address" --idle "$2" --time 10m --timeout 30s >"$work/client" 2>&1 &
    await "$work/client" '^connected via' $!
    sleep 1
    for field in VmRSS VmPin; do
        awk -v field=$field: '$1 == field { printf "%d ", $2 }' /proc/{$server,$!}/status
    done
    echo
)

# rate PATH IDLE
rate() (
    serve "$1" --cpu 0
    figure messages_per_s rate --idle "$2" --cpu 1
)

# Prints the median, the least and the greatest of an awk expression over a file's lines.
spread() {
    awk "{ printf \"%.6f\\n\", $2 }" "$1" | sort -g |
        awk '{ v[NR] = $1 }
             END { median = (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2
                   printf "%f %f %f\n", median, v[1], v[NR] }'
}

# Ends a row. verdict VALUE [TARGET], where a target is like '<= 32'.
verdict() {
    if [ -z "${2:-}" ]; then
        echo
    elif awk "BEGIN { exit !($1 $2) }"; then
        echo "  $2 met"
    else
        echo "  $2 MISSED"
        status=1
    fi
}

# ratio_row LABEL FILE OUR_COLUMN THEIR_COLUMN [TARGET]
ratio_row() {
    local ours theirs ratio least most
    read -r ours _ < <(spread "$2" "\$$3")
    read -r theirs _ < <(spread "$2" "\$$4")
    read -r ratio least most < <(spread "$2" "\$$3 / \$$4")
    printf '  %-34s %9.0f/s against %9.0f/s: %.2f (%.2f to %.2f)' \
        "$1" "$ours" "$theirs" "$ratio" "$least" "$most"
    verdict "$ratio" "${5:-}"
}

# The file's lines are: idle connections, then as `memory` prints. The first has none.
# memory_row LABEL FILE COLUMN [TARGET]
memory_row() {
    local few many
    read -r few many < <(awk -v c="$3" \
        'NR == 1 { base = $c; next } { printf "%f ", ($c - base) / $1 } END { print "" }' "$2")
    printf '  %-34s %9.1f %9.1f' "$1" "$few" "$many"
    verdict "$many" "${4:-}"
}

# idle_part PATH FEW MANY
idle_part() {
    local idle round figures file=$work/$1 resident='' pinned='' kept=''
    case $1 in
    tcp) resident='<= 32' kept='>= 0.9' ;;
    rdma) pinned='<= 32' ;;
    esac
    for idle in 0 "$2" "$3"; do
        figures=$(memory "$1" "$idle")
        echo "$idle $figures" >>"$file-memory"
    done
    printf '%-36s %9d %9d\n' "$1: KiB for each idle connection" "$2" "$3"
    memory_row 'resident, listener' "$file-memory" 2 "$resident"
    memory_row 'resident, dialler' "$file-memory" 3 "$resident"
    if [ -n "$pinned" ]; then
        memory_row 'pinned, listener' "$file-memory" 4 "$pinned"
        memory_row 'pinned, dialler' "$file-memory" 5 "$pinned"
    fi
    for ((round = 0; round < rounds; round++)); do
        figures=$(for idle in "$2" 0 "$3"; do rate "$1" "$idle"; done)
        echo "${figures//$'\n'/ }" >>"$file-rate"
    done
    echo "$1: one busy connection's messages, against none idle"
    ratio_row "beside $2" "$file-rate" 1 2
    ratio_row "beside $3" "$file-rate" 3 2 "$kept"
}

# Connections a second, over all of cmtime's steps from making ids to destroying them.
cmtime_rate() (
    count=300
    cmtime -b "$RDMA_IP" -p "$1" >"$work/server" 2>&1 &
    trap 'jobs -p | xargs -r kill 2>/dev/null || :; wait' EXIT
    until rdma resource show cm_id | grep -q "LISTEN.*:$1"; do
        kill -0 $! 2>/dev/null || die "cmtime did not start: $(cat "$work/server")"
        sleep 0.05
    done
    timeout 60 cmtime -s "$RDMA_IP" -p "$1" -c $count >"$work/client" 2>&1 ||
        die "cmtime failed: $(tail -n 3 "$work/client")"
    awk -F: -v count=$count 'NF == 2 { ms += $2 } END { print count * 1000 / ms }' "$work/client"
)

connect_rate() (
    serve rdma
    figure connects_per_s connect "$@"
)

connect_part() {
    local round figures
    command -v cmtime >/dev/null || die "cmtime is missing (install rdmacm-utils)"
    for ((round = 0; round < rounds; round++)); do
        figures=$(connect_rate && cmtime_rate $((cmtime_port + round)) && connect_rate -c 1)
        echo "${figures//$'\n'/ }" >>"$work/connect"
    done
    echo "rdma: connections made and closed, against cmtime's, which are all under way at once"
    ratio_row '32 at a time' "$work/connect" 1 2 '>= 0.5'
    ratio_row 'one at a time' "$work/connect" 3 2
}

[ -x "$verbline" ] || die "there is no $verbline; build first, or name the build folder"
for part in "${parts[@]}"; do
    case $part in
    tcp | shm)
        [ "$(ulimit -Hn)" -ge 10100 ] || die "it takes 10100 descriptors (raise ulimit -Hn)"
        ;;
    rdma | connect) [ -n "${RDMA_IP:-}" ] || die "set RDMA_IP to an RDMA interface's address" ;;
    *) die "there is no part '$part' (try tcp, shm, rdma or connect)" ;;
    esac
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

processor=$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)
echo "$("$verbline" --version), $rounds rounds of $seconds s, $processor"
for part in "${parts[@]}"; do
    case $part in
    connect) connect_part ;;
    rdma) idle_part rdma 100 1000 ;;
    *) idle_part "$part" 1000 10000 ;;
    esac
done
exit $status
