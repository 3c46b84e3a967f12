#!/usr/bin/env bash
# Calls from host B to host A while the cables are out for a while: cable.sh BUILD_DIR SHARED a|b
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] || exit 1
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

shared=$(realpath "$2") fault=$(realpath "$(dirname "$0")/../faults/fault") calls=100
export VERBLINE_PATHS=rdma VERBLINE_LIVENESS=2s VERBLINE_RESUME=2m

await_file() {
    until [ -e "$shared/$1" ]; do sleep 0.3; done
}

serves() {
    start /dev/null server.out "$build/examples/rpc/nfs_server" 0.0.0.0:7471
    touch "$shared/listening"
    await_file called
    kill -TERM "$server"
    wait "$server"
    cp server.out "$shared/counting" && mv "$shared/counting" "$shared/counted"
    sleep "$patience"
}

calls_survive_a_pulled_cable_and_run_once() {
    await_file listening
    "$verbline" rpc ping 198.51.100.1:7471 nfs 3 -c "$calls" -i 100ms --timeout 100s \
        >client.out 2>client.log &
    local client=$!
    await client.out 'via rdma' "$client"
    "$fault" cut 0 1
    await client.log 'lost the rdma path' "$client"
    "$fault" plug 0 1
    ends 0 "$client" client.log
    has client.out "^$calls round trips"
    touch "$shared/called"
    await_file counted
    has "$shared/counted" ": calls $calls,"
}

if [ "$3" = a ]; then
    patience=600
    run serves serves >/dev/null
else
    run calls_survive_a_pulled_cable_and_run_once calls_survive_a_pulled_cable_and_run_once
fi
finish
