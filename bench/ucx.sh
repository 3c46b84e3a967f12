#!/usr/bin/env bash
# Runs `verbline bench` beside ucx_perftest: 64-byte messages over shared memory and loopback TCP.
#
#   bench/ucx.sh [BUILD_DIR]
#
# Latency between cores drifts from minute to minute, so only neighbouring runs can be compared:
# each round runs both programs back to back, and the result is the median of the rounds' ratios.
# Servers run on core 0 and clients on core 1. The status is 1 if a median misses its target.
#
# Settings: UCX_PREFIX (without it, UCX is installed from conda-forge into a cache folder),
#           ROUNDS (5), SECONDS_EACH (1), UCX_PORT (13337).
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C

verbline=${1:-build}/verbline
rounds=${ROUNDS:-5} seconds=${SECONDS_EACH:-1} ucx_port=${UCX_PORT:-13337}
ucx=${UCX_PREFIX:-${XDG_CACHE_HOME:-$HOME/.cache}/verbline-bench/ucx-1.22}
declare -A transports=([shm]='posix,cma' [tcp]=tcp)

die() {
    echo "ucx.sh: $*" >&2
    exit 2
}

find_ucx() {
    [ ! -x "$ucx/bin/ucx_perftest" ] || return 0
    [ -z "${UCX_PREFIX:-}" ] || die "there is no bin/ucx_perftest in $UCX_PREFIX"
    command -v micromamba >/dev/null || die "set UCX_PREFIX, or install micromamba to fetch UCX"
    micromamba create -qy -p "$ucx" --override-channels -c conda-forge ucx=1.22 >&2
}

# Starts a server, which ends with the calling subshell, and waits until it prints PATTERN.
# serve PATTERN COMMAND...
serve() {
    : >"$work/server"
    "${@:2}" >"$work/server" 2>&1 &
    server=$!
    trap 'kill "$server" 2>/dev/null || :; wait' EXIT
    until grep -q "$1" "$work/server"; do
        kill -0 "$server" 2>/dev/null || die "the server did not start: $(cat "$work/server")"
        sleep 0.02
    done
}

# measure_verbline PATH JSON_KEY BENCH_ARGUMENT...
measure_verbline() (
    address=tcp://127.0.0.1:0
    [ "$1" = tcp ] || address=shm://verbline-bench-$$
    serve '^listening on' "$verbline" bench serve "$address" --cpu 0
    address=$(sed -n 's/^listening on //p' "$work/server")
    "$verbline" bench "${@:3}" "$address" --size 64 --time "$seconds" --cpu 1 --json \
        >"$work/client" 2>&1 || die "$(cat "$work/client")"
    sed -n "s/.*\"$2\": \([0-9.]*\).*/\1/p" "$work/client"
)

# Prints the mean half round trip in microseconds, or messages per second.
# measure_ucx PATH ucp_am_lat|tag_bw ITERATIONS
measure_ucx() (
    export UCX_TLS=${transports[$1]}
    [ "$1" != tcp ] || export UCX_NET_DEVICES=lo
    serve 'Waiting for connection' stdbuf -oL "$ucx/bin/ucx_perftest" -p "$ucx_port" -c 0
    "$ucx/bin/ucx_perftest" 127.0.0.1 -p "$ucx_port" -c 1 -t "$2" -s 64 -n "$3" -w $(($3 / 10)) \
        >"$work/client" 2>&1 || die "$(cat "$work/client")"
    wait "$server"
    column=9
    [ "$2" = tag_bw ] || column=5
    awk -v column=$column '$1 == "Final:" { print $column }' "$work/client"
)

# ucx_perftest counts iterations, not time: find out how many fill a run.
calibrate() {
    local latency rate
    latency=$(measure_ucx "$1" ucp_am_lat 20000)
    rate=$(measure_ucx "$1" tag_bw 100000)
    awk -v s="$seconds" -v latency="$latency" -v rate="$rate" \
        'BEGIN { printf "%d %d\n", s * 1e6 / (2 * latency) + 10, s * rate + 10 }'
}

# Appends "verbline's figure, UCX's figure" to one file for each measure.
# round PATH ROUND_TRIPS MESSAGES
round() {
    local latency ucx_latency rate ucx_rate batched
    latency=$(measure_verbline "$1" half_rtt_us latency)
    ucx_latency=$(measure_ucx "$1" ucp_am_lat "$2")
    rate=$(measure_verbline "$1" messages_per_s rate)
    ucx_rate=$(measure_ucx "$1" tag_bw "$3")
    batched=$(measure_verbline "$1" messages_per_s rate --batch)
    echo "$latency $ucx_latency" >>"$work/$1-latency"
    echo "$rate $ucx_rate" >>"$work/$1-rate"
    echo "$batched $ucx_rate" >>"$work/$1-batched"
    printf '%s: %.3f us against %.3f; %.0f/s, batched %.0f/s, against %.0f/s\n' \
        "$1" "$latency" "$ucx_latency" "$rate" "$batched" "$ucx_rate" >&2
}

# Prints the median, the least and the greatest of an awk expression over a file's lines.
spread() {
    awk "{ printf \"%.6f\\n\", $2 }" "$1" | sort -g |
        awk '{ v[NR] = $1 }
             END { median = (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2
                   printf "%f %f %f\n", median, v[1], v[NR] }'
}

# row PATH MEASURE LABEL DIVISOR COMPARISON TARGET
row() {
    local file=$work/$1-$2 ours theirs ratio least most verdict=met
    read -r ours _ < <(spread "$file" "\$1 / $4")
    read -r theirs _ < <(spread "$file" "\$2 / $4")
    read -r ratio least most < <(spread "$file" "\$1 / \$2")
    awk "BEGIN { exit !($ratio $5 $6) }" || verdict=MISSED status=1
    printf '%-5s %-22s %9.3f %9.3f %7.2f %7.2f to %-7.2f %s %-5s %s\n' \
        "$1" "$3" "$ours" "$theirs" "$ratio" "$least" "$most" "$5" "$6" $verdict
}

[ -x "$verbline" ] || die "there is no $verbline; build first, or name the build folder"
find_ucx
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for path in shm tcp; do
    counts=$(calibrate $path)
    for ((i = 0; i < rounds; i++)); do round $path "${counts% *}" "${counts#* }"; done
done

status=0
ucx_version=$("$ucx/bin/ucx_info" -v | sed -n 's/.*Library version: //p')
processor=$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)
echo "$("$verbline" --version), UCX $ucx_version, $rounds rounds of $seconds s, $processor"
printf '%-5s %-22s %9s %9s %7s %-18s %s\n' path measure verbline UCX ratio '   spread' target
for path in shm tcp; do
    row $path latency 'half round trip, us' 1 '<=' 1.25
    row $path rate 'rate, million/s' 1e6 '>=' 0.8
    row $path batched 'batched, million/s' 1e6 '>=' 2
done
exit $status
