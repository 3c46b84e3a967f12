#!/usr/bin/env bash
# Tests VERBLINE_LOG, and logs that nobody reads: log.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

here=$(realpath "$(dirname "$0")")
echo_server=$build/examples/echo_server client=$build/examples/blocking_client
head='^verbline\[[0-9]+\] [0-9:]{8}\.[0-9]{6}Z'

# in_order FILE REGEX...
in_order() {
    local pattern
    pattern=$(printf '.*%s' "${@:2}")
    [[ $(<"$1") =~ $pattern ]] || die "$1 lacks /$pattern/: $(<"$1")"
}

lacks() {
    ! grep -Ei -- "$2" "$1" || die "is in $1"
}

shows_each_step() {
    VERBLINE_LOG=debug start /dev/null server.out "$echo_server" 127.0.0.1:0
    VERBLINE_LOG=debug exits 0 "$client" "localhost:${address##*:}"
    same client.out <(echo hello)
    in_order client.log 'connection 1: dialling localhost' 'looked up localhost' 'trying tcp' \
        ': hello' 'accepted by' 'trying shm' 'connected to' 'closing' 'ended: closed in good order'
    ! grep -Ev "$head (info|debug): " client.log || die 'is not a line of the log'
    await server.log 'ended: ' "$server"
    in_order server.log 'connection 1: request from' 'accepted' 'connected to' 'ended: '
}

says_why_it_is_on_tcp() {
    VERBLINE_PATHS=tcp start /dev/null server.out "$echo_server" 127.0.0.1:0
    VERBLINE_LOG=$' Info\r' exits 0 "$client" "$address"
    in_order client.log 'via tcp' 'passed over shm: listener: VERBLINE_PATHS leaves it out' \
        'passed over rdma: listener: VERBLINE_PATHS leaves it out'
    lacks client.log 'debug: '
}

# The listener's end too hears of a reason that comes after the connection has started.
says_a_late_reason() {
    VERBLINE_LOG=info start /dev/null server.out "$echo_server" 127.0.0.1:0
    python3 - "${address##*:}" <<'END' || exit 1
import contextlib, socket, struct, sys
def packet(kind, *fields):
    body = b"".join(struct.pack("<HH", tag, len(value)) + value for tag, value in fields)
    return struct.pack("<I", len(body) << 8 | kind) + b"verbline" + body
def number(tag, value):
    return tag, struct.pack("<Q", value)
peer = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
peer.sendall(packet(1, number(1, 1), number(3, 100), number(4, 4096), number(5, 7)))
peer.recv(1)
note = packet(6, (39, b"dialler: late"))
peer.sendall(packet(5, number(8, 1)) + note + note + packet(7))
with contextlib.suppress(ConnectionResetError):
    while peer.recv(4096):
        pass
END
    in_order server.log 'via tcp' 'passed over rdma: dialler: late'
    [ "$(grep -c 'dialler: late' server.log)" = 1 ] || die "not said once: $(<server.log)"
}

is_quiet_otherwise() {
    start /dev/null server.out "$echo_server" 127.0.0.1:0
    for level in '' off error warning; do
        VERBLINE_LOG=$level exits 0 "$client" "$address"
        same client.log /dev/null
    done
}

refuses_a_bad_value() {
    for level in verbose 1 debugging 'debug,info'; do
        VERBLINE_LOG=$level exits 1 "$client" 127.0.0.1:1
        has client.log "^VERBLINE_LOG is '$level': it takes off, error, warning, info or debug$"
    done
}

# A key, a secret or a proof would show as a long run of digits, or as bytes that are not text.
keeps_secrets() {
    "$verbline" keygen key && "$verbline" keygen other
    export VERBLINE_LOG=debug
    serve listen 127.0.0.1:0 --echo --key-file key
    exits 1 "$verbline" ping "$address" --key-file other
    mv client.log refused.log
    exits 0 "$verbline" connect "$address" --key-file key --encrypt <<<'attack at dawn'
    has server.log 'request from .*encrypted'
    [ "$(grep -c 'different key' server.log)" = 1 ] || die "not said once: $(<server.log)"
    for log in server.log client.log refused.log; do
        lacks "$log" "[0-9a-f]{17}|$(head -c 8 key)|\?|attack"
    done
}

cleans_what_peers_say() {
    VERBLINE_LOG=debug start /dev/null server.out "$echo_server" 127.0.0.1:0
    "$build/tests/cli/names" "$address" 1 $'a\n\e[2J' 2>names.log &
    await names.log '^up' $!
    has server.log "node 'a\?\?\[2J0'"
}

# The library raises no SIGPIPE, and writes no line into a socket that took the number 2.
survives_without_stderr() {
    start /dev/null server.out "$echo_server" tcp://127.0.0.1:0
    export VERBLINE_LOG=debug
    mkfifo pipe
    # shellcheck disable=SC2094 # a pipe with no reader
    exec 3<>pipe 4>pipe 3<&-
    env --default-signal=PIPE "$client" "$address" >client.out 2>&4 || die "status $?"
    same client.out <(echo hello)
    "$client" "$address" <&- >&- 2>&- || die "status $? with 0, 1 and 2 closed"
}

# unread KIND TEST COMMAND...: see unread_log.py.
unread() {
    "$here/unread_log.py" "$@"
}

unread_by_forward() {
    serve listen tcp://127.0.0.1:0 --echo
    unread "$1" "$2" "$verbline" forward tcp://127.0.0.1:0 "$address" "${@:3}"
}

# A client waits for its reader, but not once it is told to stop.
client_stops_while_unread() {
    serve listen tcp://127.0.0.1:0 --echo
    mkfifo pipe
    exec 3<>pipe
    "$verbline" ping "$address" -c 1000000000 >pipe 2>&1 3<&- &
    local ping=$! now=0 last=-1
    until ((now > 10000 && now == last)); do
        sleep 0.2
        last=$now now=$(awk '/^wchar/ { print $2 }' /proc/"$ping"/io)
    done
    kill -TERM "$ping"
    ends 0 "$ping" server.log
}

tcp=tcp://127.0.0.1:0 debug=(env VERBLINE_LOG=debug)
run unread_forward unread_by_forward pipe stops
run unread_forward_verbose unread_by_forward socket counts -v
run unread_echo unread terminal stops "$verbline" listen $tcp --echo
run unread_echo_threads unread pipe counts "$verbline" listen $tcp --echo --threads 2 -v
run unread_bench unread pipe stops "${debug[@]}" "$verbline" bench serve $tcp
run unread_9p unread socket stops "$verbline" 9p serve "$work" --listen 127.0.0.1:0 --read-only -v
run unread_library unread pipe counts "${debug[@]}" "$echo_server" $tcp
run unread_library_terminal unread terminal counts "${debug[@]}" "$echo_server" $tcp
run client_stops_while_unread client_stops_while_unread
for test in shows_each_step says_why_it_is_on_tcp says_a_late_reason is_quiet_otherwise \
    refuses_a_bad_value keeps_secrets cleans_what_peers_say survives_without_stderr; do
    run $test $test
done
finish
