#!/usr/bin/env bash
# Tests listen --echo --threads: threads.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

# threads_echo ADDRESS PATH OPTION...
threads_echo() {
    local i task clients=() busy=0
    "$verbline" keygen key 2>/dev/null
    serve listen "$1" --echo --threads 3 "${@:3}"
    for i in 0 1 2 3 4 5; do
        # shellcheck disable=SC2094 # the input waits for a line in the log
        once_settled "client$i.log" "$2" "$down" |
            "$verbline" connect "$address" "${@:3}" >"client$i.out" 2>"client$i.log" &
        clients[i]=$!
    done
    for i in "${!clients[@]}"; do
        ends 0 "${clients[i]}" "client$i.log"
        carried "client$i" "$2" "$down"
    done
    # A thread reads nothing until it is woken for a connection.
    for task in "/proc/$server/task/"*; do
        [ "${task##*/}" = "$server" ] || ! grep -Eq '^rchar: [1-9]' "$task/io" || ((++busy))
    done
    [ "$busy" -ge 3 ] || die "$busy threads served the clients, not 3"

    # It stops although a client is still there.
    "$verbline" ping "$address" "${@:3}" -c 1000000 -i 1ms >ping.out 2>ping.log &
    await ping.out 'seq=1 ' $!
    kill -TERM "$server"
    ends 0 "$server" server.log
}

wrong_usage() {
    exits 2 "$verbline" listen 127.0.0.1:0 --threads 2
    has client.log 'threads needs --echo'
    exits 2 "$verbline" listen 127.0.0.1:0 --echo --threads 0
    has client.log 'threads takes a whole number, above zero'
    exits 2 "$verbline" listen pigeon://127.0.0.1:0 --echo --threads 2
    has client.log pigeon
}

run threads_wrong_usage wrong_usage
run threads_over_tcp threads_echo tcp://127.0.0.1:0 tcp
run threads_over_shm threads_echo "shm://verbline-threads-$$" shm
run threads_rise_to_shm threads_echo 127.0.0.1:0 shm
run threads_encrypted threads_echo 127.0.0.1:0 shm --key-file key --encrypt
finish
