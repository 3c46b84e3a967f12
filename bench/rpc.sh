#!/usr/bin/env bash
# Small RPC calls on libverbline-rpc, beside libtirpc's own TCP transport on loopback.
#
#   bench/rpc.sh [BUILD_DIR]
#
# Every server is the same dispatcher under svc_run. Each round runs all the measures back to back,
# and the result is the median of the rounds' ratios. libtirpc's client has one call in flight, and
# gets the better of two placements: beside its server on core 0, or on core 1, where ours always
# is. Both of our ends poll for spin_us before they sleep. RDMA is not measured.
#
# Settings: ROUNDS (5), SECONDS_EACH (1).
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C
# shellcheck source-path=SCRIPTDIR source=table.sh
. "$(dirname "$0")/table.sh"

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
    echo "libtirpc $apart/s, on one core $together/s;" \
        "shm $shm/s, tcp $tcp/s, pipelined $pipelined/s" >&2
}

# row LABEL COLUMN TARGET
row() {
    local file=$work/rounds share="\$$2 / \$1"
    cells "$1" "$(median "$file" "\$$2")" "$(median "$file" "\$1")" "$(ratio "$file" "$share")" \
        "$(judge "$3" "$file" "$share")"
}

[ -x "$bench" ] || die "there is no $bench; build first, or name the build folder"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for ((i = 0; i < rounds; i++)); do round; done

heading 'our client' 'calls per second' "libtirpc's" ratio target
row "\`shm://\`, one call at a time" 2 '>= 3'
row "\`tcp://\`, one call at a time" 3 '>= 1'
row "\`tcp://\`, 32 in flight" 4 '>= 5'
echo
echo "$rounds rounds of $seconds s, with libtirpc $(pkg-config --modversion libtirpc)."
