#!/usr/bin/env bash
# Tests the command on the raw RDMA schemes: raw.sh BUILD_DIR IP
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

host=${2:?the second argument is the address of the RDMA device}
[[ $host != *:* ]] || host=[$host]
schemes=(rdma+raw rdma-oob+raw)

# iWARP has no exchange over TCP.
[ ! -e /sys/class/infiniband/siw0 ] || schemes=(rdma+raw)

# SCHEME. The reader starts once the sender has had time to use up every receive.
slow_reader_gets_everything() {
    mkfifo output
    { await client.log '^connected via rdma ' $$ && sleep 2 && cat; } <output >server.out &
    local reader=$!
    start /dev/null output "$verbline" listen "$1://$host:0" "${patient[@]}"
    exits 0 "$verbline" connect "$address" "${patient[@]}" <"$up"
    ends 0 "$server" server.log
    wait "$reader"
    same "$up" server.out
}

# SCHEME. Two forwarders pass messages, which have no end of their own. The second must not give
# the program behind it a clean end.
killed_forwarder_is_a_failure() {
    start <(sleep 600) server.out "$verbline" listen tcp+raw://127.0.0.1:0
    local reader=$server
    mv server.log reader.log
    start /dev/null /dev/null "$verbline" forward "$1://$host:0" "$address" "${patient[@]}"
    mv server.log second.log
    start /dev/null /dev/null "$verbline" forward tcp+raw://127.0.0.1:0 "$address" "${patient[@]}"
    "$verbline" connect "$address" < <(echo half && sleep 600) 2>client.log &
    await server.out half $!
    kill -KILL "$server"
    ends 1 "$reader" reader.log
    await second.log 'without a close' $$
}

# SCHEME. A file that is cut short must not pass for a whole one.
killed_sender_is_a_failure() {
    start <(sleep 600) server.out "$verbline" listen "$1://$host:0"
    "$verbline" connect "$address" < <(echo half && sleep 600) 2>client.log &
    await server.out half $!
    kill -KILL $!
    ends 1 "$server" server.log
}

for scheme in "${schemes[@]}"; do
    run "file_over_$scheme" transfer "$scheme://$host:0" rdma
    run "echo_over_$scheme" echoes "$scheme://$host:0" rdma
    run "slow_reader_over_$scheme" slow_reader_gets_everything "$scheme"
    run "killed_forwarder_over_$scheme" killed_forwarder_is_a_failure "$scheme"
    run "killed_sender_over_$scheme" killed_sender_is_a_failure "$scheme"
done
finish
