#!/usr/bin/env bash
# Tests the libuv and byte-stream examples: examples.sh BUILD_DIR. host.sh, blockstore.sh and the
# 9P and RPC suites run the others.
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

sources=$(realpath "$(dirname "$0")/../..")

# The reader waits, so that more than both ends can hold backs up into the server.
# floods PATH FILTER...
floods() {
    cat "$up" "$up" "$up" "$up" | head -c 24000000 >flood
    # shellcheck disable=SC2094 # the input waits for a line in the log
    once_settled client.log "$1" flood | "$verbline" connect "$address" 2>client.log |
        { sleep 0.5 && cat; } >client.out
    [ "${PIPESTATUS[1]}" = 0 ] || die "$(<client.log)"
    same client.out <("${@:2}" <flood)
}

libuv() {
    [ -e "$build/examples/libuv_server" ] || die 'it was not built (install libuv1-dev)'
    start /dev/null server.out "$build/examples/libuv_server" "$1"
    floods "$2" cat
    exits 0 "$verbline" ping "$address"
    kill -INT "$server"
    ends 0 "$server" server.log
}

stream() {
    start /dev/null server.out "$build/examples/stream_server" "$1"
    floods "$2" env LC_ALL=C tr '[:lower:]' '[:upper:]'
}

every_example_is_run() {
    local source
    for source in "$sources"/examples/*.c; do
        grep -rqE "build/examples/$(basename "$source" .c)\b" "$sources/tests" ||
            die "no test runs $source"
    done
}

for example in libuv stream; do
    run ${example}_over_shm $example 127.0.0.1:0 shm
    run ${example}_over_tcp $example tcp://127.0.0.1:0 tcp
done
run stream_over_raw_tcp stream tcp+raw://127.0.0.1:0 tcp
run every_example_is_run every_example_is_run
finish
