#!/usr/bin/env bash
# Tests the command on the raw RDMA schemes: raw.sh BUILD_DIR IP
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

host=${2:?the second argument is the address of the RDMA device}
[[ $host != *:* ]] || host=[$host]
schemes=(rdma+raw rdma-oob+raw)

# iWARP has no exchange over TCP. Nor does it wait for a receive, so the files must fit in those
# that are posted.
if [ -e /sys/class/infiniband/siw0 ]; then
    schemes=(rdma+raw)
    truncate -s 1000001 "$up" "$down"
fi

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
    run "killed_sender_over_$scheme" killed_sender_is_a_failure "$scheme"
done
finish
