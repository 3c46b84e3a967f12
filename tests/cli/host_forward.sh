#!/usr/bin/env bash
# Tests forward, raw TCP and keys in the command, on loopback: host_forward.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

raw='tcp+raw://127.0.0.1:0'
tcp=tcp://127.0.0.1:0
best=127.0.0.1:0
key=$work/key
relay=$(realpath "$(dirname "$0")/relay.py")
"$verbline" keygen "$key" || exit 1

# ---- Keys ----

keygen() {
    umask 0
    exits 0 "$verbline" keygen first
    [ "$(stat -c %a first)" = 600 ] || die "its mode is $(stat -c %a first)"
    has first '^[0-9a-f]{64}$'
    ! cmp -s first "$key" || die "two keys are the same"
    cp first copy
    exits 1 "$verbline" keygen first
    has client.log 'first.*exists'
    same first copy
    ln -s nowhere link
    exits 1 "$verbline" keygen link
    [ ! -e nowhere ] || die "it followed a symbolic link"
}

# refuses REGEX ARGUMENT...
refuses() {
    exits 2 "$verbline" "${@:2}"
    has client.log "$1"
}

wrong_usage() {
    head -c 20 "$key" >short
    refuses 'keygen needs the name' keygen
    refuses 'keygen has no option --resume' keygen new --resume 1s
    refuses 'encrypt needs --key-file' listen "$best" --encrypt
    refuses 'trust-network needs --key-file' listen "$best" --trust-network
    refuses 'exclude each other' listen "$best" --key-file "$key" --trust-network --encrypt
    refuses 'key-file takes the name' listen "$best" --key-file ''
    refuses 'short is too short: it has 20 ' listen "$best" --key-file short
    refuses 'liveness takes a time' listen "$best" --liveness soon
    refuses 'raw address has no hello' listen "$raw" --key-file "$key"
    refuses 'forward needs an address to listen on and one' forward "$raw"
    refuses pigeon forward "$raw" pigeon://127.0.0.1:1
    refuses 'too short' forward "$raw" 127.0.0.1:1 --key-file short
    refuses 'protect nothing' forward "$raw" tcp+raw://127.0.0.1:1 --key-file "$key"
}

with_key() {
    exec "$@" --key-file "$key"
}

encrypting() {
    with_key "$@" --encrypt
}

trusting() {
    with_key "$@" --trust-network
}

# keyed_transfer ADDRESS PATH CLIENT_WAY WORD [SERVER_WAY]
keyed_transfer() {
    transfer "$1" "$2" "${5:-with_key}" "$3"
    has client.log "connected via $2 .*, $4$"
    has server.log "connected via $2 .*, $4$"
}

# relay [up|down]: stands in front of $address and records each direction in a file of that name.
# In the one that is named, it flips a bit.
relay() {
    python3 "$relay" "${address##*:}" "$@" >relay.log 2>&1 &
    await relay.log '^tcp://' $!
    address=$(<relay.log)
}

# on_the_wire WAY
on_the_wire() {
    start /dev/null server.out "$1" "$verbline" listen "$tcp"
    relay
    exits 0 "$1" "$verbline" connect "$address" <<<'attack at dawn'
    ends 0 "$server" server.log
    has server.out '^attack at dawn$'
}

key_alone_encrypts() {
    on_the_wire with_key
    [ -s up ] || die "nothing was recorded"
    ! grep -aq 'attack at dawn' up || die "the data crossed in the clear"
}

trusted_network_does_not() {
    on_the_wire trusting
    has up 'attack at dawn'
}

# flipped_bit_fails up|down RECEIVER
flipped_bit_fails() {
    local -A input=([server]=$down [client]=$down [$2]=/dev/null)
    start "${input[server]}" server.out with_key "$verbline" listen "$tcp"
    relay "$1"
    exits 1 with_key "$verbline" connect "$address" <"${input[client]}"
    ends 1 "$server" server.log
    has "$2.log" '^verbline: .*changed on the way'
    same "$2.out" <(head -c "$(stat -c %s "$2.out")" "$down")
}

# Each of these dials more than once.
key_may_be_a_pipe() {
    serve bench serve "$best" --key-file <(cat "$key")
    exits 0 "$verbline" doctor "$address" --key-file <(cat "$key")
    doctor_says tcp 'works: '
    exits 0 "$verbline" bench connect "$address" --time 20ms --key-file <(cat "$key")
    forwarder far "$best" --key-file <(cat "$key")
    exits 0 with_key "$verbline" ping "$address"
    exits 0 with_key "$verbline" ping "$address"
}

strangers_do_not_take_the_one_connection() {
    "$verbline" keygen other
    listen_for_file "$tcp" tcp with_key
    exits 1 "$verbline" connect "$address" --key-file other <"$up"
    has client.log 'has a different key'
    exits 1 "$verbline" connect "$address" <"$up"
    has client.log 'the dialler has none'
    send_file tcp with_key
    server_got_file tcp
    has server.log 'has a different key'
}

tools_take_a_key() {
    serve bench serve "$best" --key-file "$key" --encrypt
    VERBLINE_PATHS=shm bench shm messages_per_s rate --key-file "$key"
    exits 0 with_key "$verbline" ping "$address"
    exits 0 with_key "$verbline" doctor "$address"
    doctor_says tcp 'works: '
}

# ---- forward ----

# forwarder NAME LISTEN OPTION...: stands in front of $address, replaces that, and sets $forwarder.
forwarder() {
    : >"$1.log"
    "$verbline" forward "$2" "$address" "${@:3}" 2>"$1.log" &
    forwarder=$!
    await "$1.log" '^listening on ' "$forwarder"
    address=$(sed -n 's/^listening on //p' "$1.log")
}

# tunnel MIDDLE OPTION...: two of them, with plain TCP at the near end. Sets $near and $far.
tunnel() {
    forwarder far "$@"
    far=$forwarder
    forwarder near "$raw" "${@:2}"
    near=$forwarder
    near_sockets=$(descriptors "$near" 'socket:*') far_sockets=$(descriptors "$far" 'socket:*')
}

await_empty_tunnel() {
    await_sockets "$near" "$near_sockets"
    await_sockets "$far" "$far_sockets"
}

# Descriptor 3 becomes a plain socket to $address.
open_socket() {
    exec 3<>"/dev/tcp/127.0.0.1/${address##*:}"
}

# echoed WORD
echoed() {
    local answer
    echo "$1" >&3
    read -r answer <&3
    [ "$answer" = "$1" ] || die "'$1' came back as '$answer'"
}

# carries_files MIDDLE PATH OPTION...
carries_files() {
    listen_for_file "$raw" tcp plainly
    tunnel "$1" "${@:3}"
    send_file tcp plainly
    server_got_file tcp
    has near.log "connected via $2 .*${3:+, encrypted}"
    await_empty_tunnel
    kill -TERM "$near" "$far"
    ends 0 "$near" near.log
    ends 0 "$far" far.log
    ! grep '^verbline: ' near.log far.log || exit 1
}

# The answer starts only once the end of the request has come through.
half_close() {
    command -v python3 >/dev/null || skip "python3 is not installed"
    start /dev/null server.out python3 -c '
import socket, sys
door = socket.create_server(("127.0.0.1", 0))
print("listening on tcp+raw://127.0.0.1:%d" % door.getsockname()[1], file=sys.stderr, flush=True)
peer = door.accept()[0]
peer.sendall(peer.makefile("rb").read())'
    tunnel "$tcp"
    exits 0 "$verbline" connect "$address" <"$up"
    same "$up" client.out
}

carries_http() {
    local program file
    for program in python3 curl; do
        command -v "$program" >/dev/null || skip "$program is not installed"
    done
    python3 -um http.server --bind 127.0.0.1 --directory "$work" 0 >server.log 2>&1 &
    await server.log ' port [0-9]+ ' $!
    address=tcp+raw://127.0.0.1:$(sed -En 's/.* port ([0-9]+) .*/\1/p' server.log)
    tunnel "$best" --key-file "$key" --encrypt
    exits 0 curl -fsS --noproxy '*' --parallel --parallel-immediate --parallel-max 4 \
        -o 'got#1' "http://${address#*//}/down?[1-12]"
    for file in got{1..12}; do same "$down" "$file"; done
}

many_connections() {
    local fd fds=() answer before
    serve listen "$raw" --echo
    tunnel "$tcp"
    before=$(($(descriptors "$near") + $(descriptors "$far")))
    while [ ${#fds[@]} -lt 200 ]; do
        exec {fd}<>"/dev/tcp/127.0.0.1/${address##*:}"
        fds+=("$fd")
        echo "I am $fd" >&"$fd"
    done
    for fd in "${fds[@]}"; do
        read -r answer <&"$fd"
        [ "$answer" = "I am $fd" ] || die "connection $fd got '$answer'"
    done
    for fd in "${fds[@]}"; do exec {fd}>&-; done
    until (($(descriptors "$near") + $(descriptors "$far") == before)); do sleep 0.02; done
}

# One client sends and does not read: it must stall, and only it.
back_pressure() {
    local position=0 last=-1
    truncate -s 256M flood
    serve listen "$raw" --echo
    tunnel "$tcp"
    mkfifo output
    "$verbline" connect "$address" <flood >output 2>stalled.log &
    client=$!
    exec 4<output
    until ((position > 0 && position == last)); do
        sleep 0.2
        last=$position position=$(awk '/^pos/ { print $2 }' /proc/"$client"/fdinfo/0)
    done
    ((position < 256 << 20)) || die "the sender was not held back"
    open_socket
    echoed 'another connection'
    same flood - <&4
    ends 0 "$client" stalled.log
}

# Connects with an input that stays open, and sets $client.
hold_open() {
    mkfifo input
    "$verbline" connect "$address" "$@" <input >client.out 2>client.log &
    client=$!
    exec 4>input
    echo first >&4
    await server.out '^first$' "$server"
}

# abort_is_passed_on VICTIM SURVIVOR: a signal makes listen and connect abort.
abort_is_passed_on() {
    start <(sleep "$patience") server.out "$verbline" listen "$raw"
    tunnel "$tcp"
    hold_open
    kill -TERM "${!1}"
    ends 1 "${!2}" "$2.log"
    has "$2.log" '^verbline: .* hung up'
}

# A plain program that reads until the end, and says what kind of end it was.
reader='
import socket, sys
if sys.argv[1:]:
    peer = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
else:
    door = socket.create_server(("127.0.0.1", 0))
    print("listening on tcp+raw://127.0.0.1:%d" % door.getsockname()[1], file=sys.stderr)
    peer = door.accept()[0]
peer.sendall(b"half")
try:
    while peer.recv(100):
        print("data", flush=True)
    print("clean end")
except ConnectionResetError:
    print("reset")'

# death_is_a_reset VICTIM SIGNAL: for the programs at both ends of the tunnel.
death_is_a_reset() {
    start /dev/null server.out python3 -c "$reader"
    tunnel "$tcp"
    python3 -c "$reader" "${address##*:}" >client.out 2>client.log &
    client=$!
    await client.out data "$client"
    await server.out data "$server"
    kill "-$2" "${!1}"
    ends 0 "$client" client.log
    ends 0 "$server" server.log
    has client.out '^reset$'
    has server.out '^reset$'
}

# Two forwarders with no raw side, so that word of the output's fate has to cross three connections.
relays() {
    forwarder far "shm://verbline-test-$$"
    forwarder near "$tcp"
}

relays_carry_files() {
    listen_for_file "$tcp" tcp plainly
    relays
    send_file tcp plainly
    server_got_file tcp
    has near.log "^connected via shm "
    ! grep '^verbline: ' near.log far.log || exit 1
}

# The target's close and the client's half-close cross somewhere on the way.
early_close_is_no_failure() {
    start /dev/null server.out "$build/tests/cli/greeter"
    relays
    local crossed=0
    while [ "$crossed" -lt 200 ]; do
        if "$verbline" connect "$address" </dev/null >client.out 2>client.log; then
            crossed=$((crossed + 1))
        else # it had not yet read the end of its input
            has client.log 'closed the connection early'
        fi
        has client.out '^ok$'
    done
}

picks_up_a_changed_key() {
    "$verbline" keygen changing
    serve listen "$tcp" --echo --key-file "$key"
    forwarder near "$raw" --key-file changing
    exits 1 "$verbline" ping "$address"
    await near.log 'different key' "$forwarder"
    cp "$key" new && mv new changing
    exits 0 "$verbline" ping "$address"
    rm changing
    exits 0 "$verbline" ping "$address"
}

# resident PID: in MiB.
resident() {
    awk '/^VmRSS/ { print int($2 / 1024) }' "/proc/$1/status"
}

# Many clients send while the target is stopped, and then stay connected and idle.
gives_memory_back() {
    local before fd fds=() senders=() size
    size=$(stat -c %s "$up")
    serve listen "$tcp" --echo
    forwarder near "$raw"
    before=$(resident "$forwarder")
    while [ ${#fds[@]} -lt 24 ]; do
        open_socket
        echoed hello
        exec {fd}<&3
        fds+=("$fd")
    done
    kill -STOP "$server"
    for fd in "${fds[@]}"; do cat "$up" >&"$fd" & done
    until (($(resident "$forwarder") > before + 64)); do sleep 0.1; done
    kill -CONT "$server"
    for fd in "${fds[@]}"; do
        head -c "$size" <&"$fd" | cmp - "$up" &
        senders+=($!)
    done
    for fd in "${senders[@]}"; do wait "$fd" || exit 1; done
    for _ in {1..300}; do
        (($(resident "$forwarder") > before + 12)) || return 0
        sleep 0.1
    done
    die "it holds $(resident "$forwarder") MiB, and began with $before"
}

# A plain listen takes one connection, so the target is there for the first client only.
dead_target_harms_nobody_else() {
    serve listen "$tcp"
    tunnel "$tcp"
    hold_open
    mv client.log first.log
    exits 1 "$verbline" connect "$address" < <(exec sleep "$patience" 4>&-)
    has far.log 'target: .*rejected'
    echo second >&4
    exec 4>&-
    ends 0 "$client" first.log
    same server.out <(printf 'first\nsecond\n')
}

outlives_its_target() {
    serve listen "tcp+raw://$own_ip:0" --echo
    local target=$address front
    tunnel "$tcp"
    front=$address
    kill -TERM "$server"
    ends 0 "$server" server.log
    exits 1 "$verbline" connect "$front" < <(sleep "$patience")
    has far.log 'target: .*listening'
    serve listen "$target" --echo
    address=$front
    open_socket
    echoed 'it is back'
}

tells_why_the_target_is_dead() {
    serve listen "tcp+raw://$own_ip:0"
    kill -TERM "$server"
    ends 0 "$server" server.log
    forwarder far "$tcp"
    exits 1 "$verbline" connect "$address"
    has client.log 'rejected: .*listening'
}

keeps_messages_whole() {
    serve listen "$tcp" --echo
    forwarder far "$best"
    exits 0 "$verbline" ping "$address" -c 3 --size 5MiB
    has client.out '^3 round trips'
}

# ---- Resuming: the path is a raw forwarder, which is killed and started again. ----

lay_path() {
    behind=tcp+raw://${address#*//} address=tcp+raw://${address#*//}
    forwarder path "tcp+raw://$own_ip:0"
    front=$address address=tcp://${address#*//}
}

cut_path() {
    kill -KILL "$forwarder"
    wait "$forwarder" 2>/dev/null
}

both_say_resuming() {
    await client.log '^resuming the connection to ' "$client"
    await server.log '^resuming the connection to ' "$server"
}

says_the_new_path() {
    serve listen "$tcp"
    lay_path
    hold_open
    cut_path
    both_say_resuming
    address=$behind
    forwarder path "$front" 4>&-
    await client.log '^now connected via tcp ' "$client"
    await server.log '^now connected via tcp ' "$server"
    echo second >&4
    exec 4>&-
    ends 0 "$client" client.log
    ends 0 "$server" server.log
    same server.out <(printf 'first\nsecond\n')
}

# says_resuming SERVER CLIENT: each is a command and its options.
says_resuming() {
    local words
    read -ra words <<<"$1"
    serve "${words[@]}" "$tcp" -v
    lay_path
    read -ra words <<<"$2"
    "$verbline" "${words[@]}" "$address" >client.out 2>client.log &
    client=$!
    await client.log '^connected via' "$client"
    await server.log 'connected to' "$server"
    cut_path
    both_say_resuming
}

forward_says_resuming() {
    serve listen "$tcp" --echo
    lay_path
    local path=$forwarder
    forwarder client "$raw"
    client=$forwarder forwarder=$path
    open_socket
    echoed before
    cut_path
    both_say_resuming
    address=$behind
    forwarder path "$front"
    echoed after
}

resume_0_does_not() {
    serve listen "$tcp"
    lay_path
    hold_open --resume 0
    cut_path
    ends 1 "$client" client.log
    has client.log 'hung up; .* bytes were acknowledged'
    ends 1 "$server" server.log
}

run file_with_key keyed_transfer $tcp tcp with_key encrypted
run file_with_key_over_shm keyed_transfer $best shm with_key keyed
run file_when_both_trust keyed_transfer $tcp tcp trusting keyed trusting
run file_when_dialler_trusts keyed_transfer $tcp tcp trusting encrypted
run file_when_listener_trusts keyed_transfer $tcp tcp with_key encrypted trusting
run file_encrypted keyed_transfer $tcp tcp encrypting encrypted
run file_encrypted_over_shm keyed_transfer $best shm encrypting encrypted
run flipped_bit_to_listener flipped_bit_fails up server
run flipped_bit_to_dialler flipped_bit_fails down client
run file_over_raw_tcp transfer $raw tcp
run forward_over_tcp carries_files $tcp tcp
run forward_over_shm carries_files "shm://verbline-test-$$" shm
run forward_encrypted carries_files $tcp tcp --key-file "$key"
run forward_passes_on_clients_abort abort_is_passed_on client server
run forward_passes_on_targets_abort abort_is_passed_on server client
run forward_aborts_when_stopped abort_is_passed_on far client
for signal in KILL HUP; do
    run forward_resets_on_${signal}_near death_is_a_reset near $signal
    run forward_resets_on_${signal}_far death_is_a_reset far $signal
done
for way in full_disk dead_pipe size_limit failing_close; do
    run forward_tells_of_servers_$way sender_hears_of $way server $tcp relays
    run forward_tells_of_clients_$way sender_hears_of $way client $tcp relays
done
for test in half_close carries_http many_connections back_pressure dead_target_harms_nobody_else \
    outlives_its_target tells_why_the_target_is_dead keeps_messages_whole relays_carry_files \
    early_close_is_no_failure picks_up_a_changed_key gives_memory_back; do
    run forward_$test $test
done
for test in keygen wrong_usage strangers_do_not_take_the_one_connection tools_take_a_key \
    key_alone_encrypts trusted_network_does_not key_may_be_a_pipe says_the_new_path \
    forward_says_resuming resume_0_does_not; do
    run $test $test
done
run ping_says_resuming says_resuming 'listen --echo --threads 2' 'ping -i 60m'
run bench_says_resuming says_resuming 'bench serve' 'bench latency --time 60m'
finish
