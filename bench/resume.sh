#!/usr/bin/env bash
# Measures how long a TCP connection stands still when its path fails: resume.sh [BUILD_DIR]
#
# It joins two network namespaces of its own with two veth links, which needs root, and runs
# `verbline ping` between them with round trips back to back. For a reset the kernel aborts the
# listener's socket. For silence the link in use is set down, and the connection moves to the other.
# The figure is the longest round trip of a run, so it includes noticing the failure and any other
# delay. The target is for the worst round. The status is 125 if it cannot make the namespaces.
#
# Settings: ROUNDS (5) for each silent case and four times as many for each reset, and
#           LIVENESS_MS (5000).
set -euo pipefail
export LC_ALL=C
# shellcheck source-path=SCRIPTDIR source=../tests/cli/namespaces.sh
. "$(dirname "$0")/../tests/cli/namespaces.sh"
# shellcheck source-path=SCRIPTDIR source=table.sh
. "$(dirname "$0")/table.sh"

verbline=${1:-build}/verbline
rounds=${ROUNDS:-5} liveness=${LIVENESS_MS:-5000}
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null; rm -rf "$work"' EXIT
make_namespaces || { echo "resume.sh: cannot make network namespaces (be root)" >&2 && exit 125; }
"$verbline" keygen "$work/key"

# await LOG REGEX PID
await() {
    until grep -Eq "$2" "$work/$1"; do
        kill -0 "$3" 2>/dev/null || { cat "$work/$1" >&2 && exit 1; }
        sleep 0.01
    done
}

# The kernel aborts the listener's socket, which sends a reset.
reset() {
    (far ss -tK state established >/dev/null)
}

silence() {
    set_link 0 down
}

# round FAULT PING_OPTION...: prints milliseconds. With traffic that is the longest round trip;
# without, the time from the fault to the dialler's word of its new path.
round() {
    local common=(--liveness "${liveness}ms" "${keys[@]}") server client began ended
    truncate -s 0 "$work/server" "$work/client"
    far "$verbline" listen tcp://0.0.0.0:0 --echo "${common[@]}" 2>"$work/server" &
    server=$!
    await server '^listening on' $server
    near "$verbline" ping "tcp://10.213.0.2:$(sed -n 's/^listening on .*://p' "$work/server")" \
        -c 2000000000 --timeout 1m --json "${common[@]}" "${@:2}" >"$work/json" 2>"$work/client" &
    client=$!
    await client '^connected via' $client
    sleep 0.$((100 + RANDOM % 900)) # so that the fault falls anywhere between two checks
    began=${EPOCHREALTIME/[.,]/}
    "$1"
    await client '^now connected via' $client
    ended=${EPOCHREALTIME/[.,]/}
    sleep 0.2
    kill $client && wait $client
    kill $server && wait $server
    set_link 0 up
    if [[ $* == *'-i 60m' ]]; then
        echo $(((ended - began) / 1000))
    else
        sed 's/.*"max_rtt_us": \([0-9.]*\).*/\1/' "$work/json" | awk '{ print $1 / 1000 }'
    fi
}

# measure NAME TARGET_MS ROUNDS FAULT PING_OPTION...
measure() {
    local i worst
    for ((i = 0; i < $3; i++)); do round "${@:4}"; done >"$work/figures"
    sort -g "$work/figures" | tail -n 1 >"$work/worst"
    worst=$(median "$work/worst" "\$1")
    cells "$1" "$(median "$work/figures" "\$1")" "$worst" "$3" \
        "$(judge "<= $2" "$work/worst" "\$1")"
}

heading failure 'median, ms' 'worst, ms' rounds target
keys=()
measure 'a reset' 100 $((4 * rounds)) reset
keys=(--key-file "$work/key" --encrypt)
measure 'a reset, encrypted' 100 $((4 * rounds)) reset
keys=()
measure 'silence, busy' $((liveness + 1000)) "$rounds" silence
measure 'silence, idle' $((liveness + 1000)) "$rounds" silence -i 60m
echo
echo "Liveness is $liveness ms."
