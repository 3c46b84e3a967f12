#!/usr/bin/env bash
# Tests ps, top and log: ps.sh BUILD_DIR
# shellcheck disable=SC2317,SC2016 # tests are called through `run`, and jq has its own variables
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=namespaces.sh
. "$(dirname "$0")/namespaces.sh"

parties=$(realpath "$(dirname "$0")/operating.py")
names=$build/tests/cli/names

# lists FILTER PID...: waits until jq finds the filter true of their connections.
lists() {
    for _ in {1..100}; do
        "$verbline" ps --json "${@:2}" >list || exit 1
        ! jq -e "$1" list >/dev/null || return 0
    done
    die "never $1: $(jq -c '.[] | {pid, path, state, queued, unread, waiting_for}' list | head -n 9)"
}

shows_both_ends() {
    serve listen "$1" --echo
    "$names" "$address" 1 n 2>names.log &
    await names.log '^up' $!
    lists "length == 2 and all(.path == \"$2\" and .state == \"open\" and .bytes_sent > 0 and
        .bytes_sent == .bytes_received and .queued == 0 and .waiting_for == null and .age > 0) and
        map([.pid, .peer_pid, .program, .dialled]) - [[$server, $!, \"verbline\", false],
        [$!, $server, \"names\", true]] == []" "$server" $!
    exits 0 "$verbline" ps $!
    has client.out "^ *$!  names .* $2(\[1\])? +open .* -$"
    kill $! && lists 'length == 0' "$server"
}

says_why_not_a_better_path() {
    serve listen 127.0.0.1:0 --echo
    without_shm "$names" "$address" 1 n 2>names.log &
    await names.log '^up' $!
    lists '.[0].why_not_shm | test("VERBLINE_PATHS")' $!
    exits 0 "$verbline" ps $!
    has client.out '^\[1\] not shm: .*VERBLINE_PATHS'
}

# It is stopped before the bytes come, so only the other end and the kernel know of them.
blames_a_stopped_reader() {
    mkfifo input
    serve listen "$1" --liveness 0
    "$verbline" connect "$address" --liveness 0 <input >/dev/null 2>client.log &
    exec 5>input
    lists "length == 2 and all(.path == \"$2\" and .state == \"open\")" "$server" $!
    kill -STOP "$server"
    until grep -q stopped "/proc/$server/status"; do sleep 0.01; done
    head -c "$3" /dev/zero >&5 &
    lists '.[0] | .waiting_for == "our_reader" and .stalled and .unread > 0' "$server"
    lists '.[0] | .waiting_for == "peer_reader" and .stalled and .queued > 0' \
        "$(jq '.[0].peer_pid' list)"
    kill -CONT "$server"
    lists ".[0] | .waiting_for == null and .bytes_received == $3" "$server"
}

# In namespaces of its own, where a link is set down.
blames_the_network() {
    make_namespaces || skip 'it needs network namespaces'
    mkfifo input
    start /dev/null server.out far "$verbline" listen tcp://10.213.0.2:0
    near "$verbline" connect "$address" --liveness "$1" <input >/dev/null 2>client.log &
    exec 5>input
    lists 'length == 2 and all(.state == "open")' "$server" $!
    set_link 0 down
    echo lost >&5
    lists ".[0] | .state == \"$2\" and .waiting_for == \"$3\" and .queued > 0" $!
}

finds_the_stalled_stream() {
    local far stalled
    start /dev/null server.out python3 "$parties" sink
    mv server.log sink.log
    serve forward "$1" "$address"
    mv server.log far.log && far=$server
    serve forward tcp+raw://127.0.0.1:0 "$address"
    python3 "$parties" streams "${address##*:}" 16 >port &
    await port . $! && stalled=$(<port)
    lists "length == 64 and (map(select(.stalled)) | length == 4 and
        (map([.pid, .dialled, .waiting_for]) - [[$server, false, \"our_reader\"],
         [$server, true, \"peer_reader\"], [$far, false, \"our_reader\"],
         [$far, true, \"peer_reader\"]] == []) and any(.remote == \"127.0.0.1:$stalled\")) and
        (map(select(.path == \"$2\" and .peer_pid)) | length == 32)" "$server" "$far"
    exits 0 "$verbline" top -c 1 -i 500ms "$server" "$far"
    has client.out '^ *PID .* SENT/S +RECEIVED/S '
    sed -n 2p client.out >first && has first 'stalled$'
    exits 0 "$verbline" top -c 2 -i 500ms --json "$server"
    jq -es 'length == 2 and all(map(select(.send_rate > 0)) | length >= 8)' client.out >/dev/null ||
        die "no rates: $(head -c 600 client.out)"
}

lists_unchanged_programs() {
    local sink
    start /dev/null server.out "$build/verbline" run -- python3 "$parties" sink
    sink=$server
    "$build/verbline" run -- python3 "$parties" streams "${address##*:}" 3 >port &
    await port . $!
    lists "map(select(.stalled)) | any(.pid == $! and .waiting_for == \"peer_reader\" and
        .local == \"127.0.0.1:$(<port)\" and .queued > 0) and all(.pid == $! or .unread > 0)" $! "$sink"
    lists 'map(select(.path == "shm" and .peer_pid and .bytes_sent + .bytes_received > 0)) |
        length >= 4' $! "$sink"
}

logs_an_unchanged_program() {
    start /dev/null server.out "$build/verbline" run -- python3 "$parties" sink
    for round in first second; do
        "$build/verbline" run -- python3 "$parties" streams "${address##*:}" 2 >"$round" &
        lists "any(.peer_pid == $!)" "$server"
        [ "$round" = second ] || exits 0 "$verbline" log "$server" info
    done
    await server.log 'is on shared memory' "$server"
}

outlives_a_closed_standard_output() {
    sh -c 'exec "$0" 127.0.0.1:0 >&- <&-' "$build/examples/echo_server" 2>server.log &
    await server.log '^listening on ' $!
    [ "$(find "/proc/$!/fd" -lname '*connections of verbline*' -printf %f)" -gt 2 ]
}

escapes_what_peers_say() {
    serve listen 127.0.0.1:0 --echo
    local name=$'a\e[2J\x9b"'
    install "$names" "$name"
    "./$name" "$address" 1 $'\e]0;"\\\xff' 2>names.log &
    await names.log '^up' $!
    lists 'any(.program == "a\u001b[2J\u009b\"") and any(.peer_node == "\u001b]0;\"\\\u00ff0")' \
        "$server" $!
    exits 0 "$verbline" ps "$server" $!
    has client.out 'a\?\[2J\?"'
    ! LC_ALL=C grep -q '[^ -~]' client.out list || die 'a raw byte is shown'
}

shows_no_data_or_key() {
    "$verbline" keygen key 2>/dev/null
    serve listen 127.0.0.1:0 --key-file key
    { echo confidential && exec sleep 60; } | "$verbline" connect "$address" --key-file key 2>log &
    await server.out confidential "$server"
    cat "$(find "/proc/$server/fd" -lname '*connections of verbline*')" >table
    has table '127\.0\.0\.1'
    ! grep -aq confidential table || die 'it has data'
    ! od -An -v -tx1 table | tr -d ' \n' | grep -q "$(grep -Eo '[0-9a-f]{64}' key)" || die 'it has the key'
}

hides_other_users() {
    [ "$UID" = 0 ] || skip 'it takes two users'
    serve listen 127.0.0.1:0 --echo
    "$names" "$address" 1 n 2>names.log &
    await names.log '^up' $!
    exits 0 with_8m_locked "$verbline" ps --json
    jq -e "all(.pid != $server)" client.out >/dev/null || die "it sees root's"
    exits 1 with_8m_locked "$verbline" ps "$server"
    has client.log 'cannot inspect'
    exits 1 with_8m_locked "$verbline" log "$server" debug
}

raises_the_log_level() {
    start /dev/null server.out "$@" 127.0.0.1:0
    exits 0 "$verbline" log "$server" DEBUG
    exits 0 "$verbline" ping "$address" -c 1
    has server.log 'connection 1: request from'
    exits 0 "$verbline" log "$server" off
    exits 0 "$verbline" ping "$address" -c 1
    ! grep 'connection 2: request from' server.log || die 'it still logs'
}

refuses_bad_input() {
    exits 2 "$verbline" ps verbline
    has client.log 'no process id'
    exits 1 "$verbline" ps 2000000000
    has client.log 'there is no process'
    exits 2 "$verbline" top -i 0
    exits 2 "$verbline" log $$ loud
    has client.log 'a level is'
    exits 1 "$verbline" log $$ info
    has client.log 'not using verbline'
    exits 0 "$verbline" ps --json $$
    has client.out '^\[\]$'
}

run both_ends_tcp shows_both_ends tcp://127.0.0.1:0 tcp
run both_ends_shm shows_both_ends "shm://ps-$$" shm
run stopped_tcp blames_a_stopped_reader tcp://127.0.0.1:0 tcp 100
run stopped_tcp_full blames_a_stopped_reader 'tcp://*:0' tcp 20000000
run stopped_shm blames_a_stopped_reader "shm://ps-stopped-$$" shm 100
run stalled_tcp finds_the_stalled_stream tcp://127.0.0.1:0 tcp
run stalled_shm finds_the_stalled_stream "shm://ps-stalled-$$" shm
run network blames_the_network 0 open network
run new_path blames_the_network 1s resuming new_path
run unchanged lists_unchanged_programs
run log_command raises_the_log_level "$verbline" listen --echo
run log_library raises_the_log_level "$build/examples/echo_server"
for test in says_why_not_a_better_path escapes_what_peers_say \
    logs_an_unchanged_program outlives_a_closed_standard_output \
    shows_no_data_or_key hides_other_users refuses_bad_input; do
    run $test $test
done
finish
