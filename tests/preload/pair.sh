#!/usr/bin/env bash
# Runs Redis under verbline run between two lab hosts, and drops RoCE under it:
#
#   tools/lab --pair 'tests/preload/pair.sh BUILD a' 'tests/preload/pair.sh BUILD b'
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] || { echo "FAIL pair: it drops packets, so only the lab may run it" && exit 1; }
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

server_ip=198.51.100.1
# The hosts share no file but in the project's folder, where B waits for A's key.
key=$build/run-pair.key
options=(--networks "198.51.100.0/24,203.0.113.0/24" --key-file "$key")
export VERBLINE_LIVENESS=3s

if [ "$2" = a ]; then
    rm -f "$key"
    "$verbline" keygen "$key" >/dev/null 2>&1
    ln -s /usr/bin/redis-check-rdb "$work/redis-server"
    "$verbline" run "${options[@]}" -- "$work/redis-server" --protected-mode no --save '' >/dev/null
    exit
fi

counted() {
    redis-cli -h "$server_ip" get count
}

# await_count MORE
await_count() {
    local end=$(($(counted) + $1))
    until (($(counted) >= end)); do
        kill -0 "$client" 2>/dev/null || die "the client has ended: $(tail -n 5 client.log)"
        sleep 0.3
    done
}

roce_packets() {
    rdma statistic show link rxe0/1 | sed -n 's/.* rcvd_pkts \([0-9]*\).*/\1/p'
}

redis_carries_on_when_roce_is_dropped() {
    local before first
    until redis-cli -h "$server_ip" set count 0 >/dev/null 2>&1; do sleep 0.5; done
    mkfifo commands
    VERBLINE_LOG=info under -v "${options[@]}" -- redis-cli -h "$server_ip" <commands >client.out 2>client.log &
    client=$!
    until [ -e enough ]; do printf 'incr count\n%.0s' {1..20} && sleep 0.1; done >commands &
    await client.log 'goes through the relay' "$client"
    has client.log 'via rdma'
    await_count 20
    first=$(counted) before=$(roce_packets)
    await_count 200
    (($(roce_packets) - before >= 200)) || die 'the replies have not come over RoCE'

    "$here/../faults/fault" drop-roce || exit 1
    await client.log 'via tcp' "$client"
    await_count 200
    touch enough
    ends 0 "$client" client.log
    same client.out <(seq "$(counted)")
    reported '.[0] | .connections == 1 and .promoted == 1'
    # Each request is 25 bytes, and those after the drop went through the relay too.
    reported ".[0].bytes_fast >= 25 * $(($(counted) - first))"
}

run redis_carries_on_when_roce_is_dropped redis_carries_on_when_roce_is_dropped
finish
