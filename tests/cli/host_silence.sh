#!/usr/bin/env bash
# Tests paths that fall silent, between two network namespaces: host_silence.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=namespaces.sh
. "$(dirname "$0")/namespaces.sh"

# connect_over_link_0 OPTION...: descriptor 3 is the client's input, and 4 the server's.
connect_over_link_0() {
    make_namespaces || skip "making network namespaces with veth links takes root"
    mkfifo server.in client.in
    start <(exec cat server.in) server.out \
        far "$verbline" listen tcp://0.0.0.0:7471 --liveness 1s "$@"
    near "$verbline" connect tcp://10.213.0.2:7471 --liveness 1s "$@" \
        <client.in >client.out 2>client.log &
    client=$!
    exec 3>client.in 4>server.in
    await client.log '^connected via tcp to 10.213.0.2' "$client"
    await server.log '^connected via' "$server"
}

send_files() {
    cat "$up" >&3 4>&- &
    cat "$down" >&4 3>&- &
    exec 3>&- 4>&-
}

files_arrive() {
    ends 0 "$client" client.log
    ends 0 "$server" server.log
    same "$up" server.out
    same "$down" client.out
}

busy_connection_moves() {
    connect_over_link_0
    set_link 0 down
    send_files
    files_arrive
    has client.log 'lost the tcp path: .*stopped answering'
    has client.log '^now connected via tcp to 10.213.1.2'
}

idle_connection_moves() {
    connect_over_link_0
    set_link 0 down
    await client.log '^now connected via tcp to 10.213.1.2' "$client"
    send_files
    files_arrive
}

outage_is_waited_out() {
    connect_over_link_0
    set_link 1 down
    set_link 0 down
    send_files
    await client.log 'lost the tcp path' "$client"
    await server.log 'lost the tcp path' "$server"
    set_link 0 up
    files_arrive
}

# One end is stopped while the other waits, since an end whose peer exits first gives up sooner.
window_ends_on_the_dialler() {
    connect_over_link_0 --resume 500ms
    # The client too for a moment, or it might give up before it has its input.
    kill -STOP "$client" "$server"
    set_link 1 down
    set_link 0 down
    echo lost >&3
    kill -CONT "$client"
    ends 1 "$client" client.log
    has client.log 'no other path was found within 500 ms; 0 of 9 bytes were acknowledged'
    kill -CONT "$server"
    ends 1 "$server" server.log
}

window_ends_on_the_listener() {
    connect_over_link_0 --resume 500ms
    kill -STOP "$client"
    set_link 1 down
    set_link 0 down
    ends 1 "$server" server.log
    has server.log 'did not come back within 500 ms'
    kill -CONT "$client"
    ends 1 "$client" client.log
}

# Behind a shut window the kernel has nothing in flight, and asks only now and then.
loss_behind_a_shut_window() {
    connect_over_link_0 --resume 0
    kill -STOP "$server"
    cat "$up" >&3 &
    until (near ss -tno) | grep -q persist; do sleep 0.02; done
    set_link 0 down
    ends 1 "$client" client.log
    has client.log 'stopped answering'
}

for test in busy_connection_moves idle_connection_moves outage_is_waited_out \
    window_ends_on_the_dialler window_ends_on_the_listener loss_behind_a_shut_window; do
    run $test $test
done
finish
