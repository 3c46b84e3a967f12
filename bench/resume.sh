#!/usr/bin/env bash
# Measures how long a TCP connection stands still when its path fails: resume.sh [BUILD_DIR]
#
# Needs root, for two network namespaces of its own. Settings: ROUNDS (5) for each silent case and
# four times as many for each reset, and LIVENESS (5s).
set -euo pipefail
# shellcheck source=../tests/cli/namespaces.sh
. "$(dirname "$0")/../tests/cli/namespaces.sh"

verbline=${1:-build}/verbline
rounds=${ROUNDS:-5}
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null; rm -rf "$work"' EXIT
make_namespaces || { echo "resume.sh: cannot make network namespaces (be root)" >&2 && exit 1; }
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
    local common=(--liveness "${LIVENESS:-5s}" "${keys[@]}") server client began ended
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

# measure NAME ROUNDS FAULT PING_OPTION...
measure() {
    local i
    for ((i = 0; i < $2; i++)); do round "${@:3}"; done >"$work/figures"
    sort -n "$work/figures" | awk -v name="$1" '{ ms[NR] = $1 } END {
        printf "%-20s median %7.1f ms, worst %7.1f ms, %d rounds\n", name, ms[int((NR + 1) / 2)],
            ms[NR], NR }'
}

keys=(--key-file "$work/key" --encrypt)
measure 'reset, encrypted' $((4 * rounds)) reset
keys=()
measure reset $((4 * rounds)) reset
measure 'silence, busy' "$rounds" silence
measure 'silence, idle' "$rounds" silence -i 60m
