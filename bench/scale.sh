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
# on core 0 and clients on core 1. The ratios are noisy, and one over 1 is no gain.
#
# Memory is a process's VmRSS or VmPin with N idle connections, less that with none, divided by N.
# Every idle connection has made one round trip of 64 bytes.
# - The kernel's memory for sockets is not counted.
# - On shared memory both ends count the same pages. A connection has two rings of 2 MiB, of which
#   only the pages that traffic has lately touched are resident.
# - On RDMA a connection owns 24 KiB of pinned buffers. The pool grows a slab at a time, and
#   newcomers lease a few MiB between them, which is what shows with 100 connections.
# - Soft-RoCE maps each send queue into the process, so that counts as resident.
#
# cmtime sends nothing. A connection of ours also says hello, tries a packet of full size, and has
# its close acknowledged.
#
# Settings: ROUNDS (5), TIME_EACH (3s: longer than liveness checks are apart), CMTIME_PORT (7480).
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C
# shellcheck source-path=SCRIPTDIR source=table.sh
. "$(dirname "$0")/table.sh"

verbline=${1:-build}/verbline
parts=(tcp shm)
[ $# -lt 2 ] || parts=("${@:2}")
rounds=${ROUNDS:-5} time=${TIME_EACH:-3s} cmtime_port=${CMTIME_PORT:-7480}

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
    "$verbline" bench "${@:2}" "$address" --time "$time" --timeout 30s --json \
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

# The file's lines are: idle connections, then as `memory` prints. The first has none.
# memory_row LABEL FILE LISTENER'S_COLUMN TARGET
memory_row() {
    local kib
    read -ra kib < <(awk -v c="$3" 'NR == 1 { listener = $c; dialler = $(c + 1); next }
        { printf "%.1f %.1f ", ($c - listener) / $1, ($(c + 1) - dialler) / $1 }
        END { print "" }' "$2")
    cells "$1 KiB for each, at listener and dialler" "${kib[0]} and ${kib[1]}" \
        "${kib[2]} and ${kib[3]}" "$(verdict "$4" "${kib[@]:2}")"
}

# The targets are for MANY. idle_part PATH FEW MANY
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
    for ((round = 0; round < rounds; round++)); do
        figures=$(for idle in "$2" 0 "$3"; do rate "$1" "$idle"; done)
        echo "${figures//$'\n'/ }" >>"$file-rate"
    done
    heading "\`$1://\`" "$2 idle" "$3 idle" target
    memory_row resident "$file-memory" 2 "$resident"
    [ -z "$pinned" ] || memory_row pinned "$file-memory" 4 "$pinned"
    cells "a busy connection's rate, to that with none idle" "$(ratio "$file-rate" "\$1 / \$2")" \
        "$(ratio "$file-rate" "\$3 / \$2")" "$(judge "$kept" "$file-rate" "\$3 / \$2")"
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
    local round figures file=$work/connect
    command -v cmtime >/dev/null || die "cmtime is missing (install rdmacm-utils)"
    for ((round = 0; round < rounds; round++)); do
        figures=$(connect_rate && cmtime_rate $((cmtime_port + round)) && connect_rate -c 1)
        echo "${figures//$'\n'/ }" >>"$file"
    done
    heading program 'connections made and closed a second' "ratio to \`cmtime\`" target
    cells "\`cmtime\`, 300 at once" "$(median "$file" "\$2")" '' ''
    cells 'verbline, 32 at a time' "$(median "$file" "\$1")" "$(ratio "$file" "\$1 / \$2")" \
        "$(judge '>= 0.5' "$file" "\$1 / \$2")"
    cells 'verbline, one at a time' "$(median "$file" "\$3")" "$(ratio "$file" "\$3 / \$2")" ''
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

for part in "${parts[@]}"; do
    case $part in
    connect) connect_part ;;
    rdma) idle_part rdma 100 1000 ;;
    *) idle_part "$part" 1000 10000 ;;
    esac
    echo
done
echo "$rounds rounds of $time."
