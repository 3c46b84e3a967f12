#!/usr/bin/env bash
# A peer that is stopped for a minute, with data waiting for it, is not taken for dead:
# host_stopped.sh BUILD_DIR. It only sleeps, so it runs beside other suites.
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

patience=180
"$verbline" keygen "$work/key" || exit 1

once_stopped() {
    until [ -e stopped ]; do sleep 0.1; done
    exec cat "$up" "$up"
}

# survives END ADDRESS OPTION...: without resuming, so that a false alarm cannot be mended.
survives() {
    start <(once_stopped) server.out "$verbline" listen "${@:2}" --resume 0
    "$verbline" connect "$address" "${@:3}" < <(once_stopped) >client.out 2>client.log &
    client=$!
    await client.log '^connected via' "$client"
    await server.log '^connected via' "$server"
    kill -STOP "${!1}"
    touch stopped
    sleep 60
    same "$1.out" /dev/null
    kill -CONT "${!1}"
    ends 0 "$client" client.log
    ends 0 "$server" server.log
    same client.out <(cat "$up" "$up")
    same server.out client.out
}

runs=()
beside() {
    { run "$@" && finish; } &
    runs+=($!)
}

beside listener_on_tcp survives server tcp://127.0.0.1:0
beside dialler_on_tcp survives client tcp://127.0.0.1:0
beside listener_on_shm survives server "shm://verbline-test-$$"
beside listener_encrypted survives server tcp://127.0.0.1:0 --key-file "$work/key" --encrypt
beside listener_on_raw_tcp survives server tcp+raw://127.0.0.1:0
for pid in "${runs[@]}"; do wait "$pid" || failures=$((failures + 1)); done
finish
