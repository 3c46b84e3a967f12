#!/usr/bin/env bash
# Tests examples/kv, restarts, key changes and systemd's sockets: daemon.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

parties=$(realpath "$(dirname "$0")/operating.py")
sources=$(realpath "$(dirname "$0")/../../examples/kv")
kv_server=$build/examples/kv/kv_server kv_client=$build/examples/kv/kv_client

# load NAME FUNCTION: repeats it until the file `stop` is there, and adds a line for each success.
load() {
    : >"$1.done"
    until [ -e stop ]; do
        "$2" "$1" 2>>failures || echo "$1 has failed" >>failures
        echo >>"$1.done"
    done &
    loads+=($!)
}

# Each load does so many more rounds.
await_rounds() {
    local file enough
    for file in ./*.done; do
        enough=$(($(wc -l <"$file") + $1))
        until [ "$(wc -l <"$file")" -ge "$enough" ]; do sleep 0.02; done
    done
}

none_failed() {
    touch stop
    wait "${loads[@]}"
    [ ! -s failures ] || die "$(head -n 4 failures)"
}

put_and_get() {
    echo "$RANDOM" >"$1.value"
    [ "$1" = small ] || head -c 300000 "$up" >>"$1.value"
    "$kv_client" "$address" put "$1" <"$1.value" &&
        "$kv_client" "$address" get "$1" | cmp - "$1.value" >&2
}

keeps_values() {
    mkdir values
    start /dev/null server.out "$kv_server" 127.0.0.1:0 values
    for size in 0 1 4194304; do
        head -c "$size" "$up" >value
        exits 0 "$kv_client" "$address" put name <value
        exits 0 "$kv_client" "$address" get name
        same value client.out
    done
    head -c 4194305 "$up" >long
    exits 1 "$kv_client" "$address" put name <long
    has client.log 'too large'
    exits 1 "$kv_client" "$address" get other
    has client.log 'No such file'
    for name in '' ../value .hidden; do exits 1 "$kv_client" "$address" get "$name"; done
    kill -TERM "$server"
    ends 0 "$server" server.log
    [ "$(cat "$sources"/*.c | wc -l)" -lt 130 ] || die 'the example is no longer short'
}

restarts_under_load() {
    local old
    mkdir values
    start /dev/null server.out "$kv_server" "$1" values
    load small put_and_get
    load large put_and_get
    for _ in 1 2 3; do
        await_rounds 3
        old=$server
        mv server.log old.log
        start /dev/null server.out "$kv_server" "$address" values
        ends 0 "$old" old.log
    done
    await_rounds 3
    none_failed
}

echoes_once() {
    [ "$("$verbline" connect "$address" "${patient[@]}" <<<"$1" 2>"$1.log")" = "$1" ] ||
        { cat "$1.log" >&2 && false; }
}

restarts_a_forwarder() {
    local target old metrics
    serve listen 127.0.0.1:0 --echo
    mv server.log target.log && target=$address
    serve forward "$own_ip:0" "$target" --restartable --metrics "$own_ip:0"
    mv server.log old.log && old=$server
    metrics=$(sed -n 's/^metrics on //p' old.log)
    { until [ -e go ]; do sleep 0.02; done && echo 'still there'; } |
        "$verbline" connect "$address" >long.out 2>long.log &
    await long.log '^connected' $!
    load short echoes_once
    await_rounds 3
    serve forward "$address" "$target" --restartable --metrics "$metrics"
    await old.log 'a successor has taken over' "$old"
    await_rounds 3
    touch go
    ends 0 "$old" old.log
    has long.out 'still there'
    none_failed
    exits 0 curl -fsS --noproxy '*' "$metrics"
}

# reloads WORDS: the server says so after a SIGHUP.
reloads() {
    : >server.log
    kill -HUP "$server"
    [ -z "$1" ] || await server.log "$1" "$server"
}

# set_key FILE OTHER
set_key() {
    cp "$2" next && mv next "$1"
}

ping_with() {
    "$verbline" ping "$address" -c 1 --key-file "$1" "${patient[@]}" >/dev/null 2>"$1.log"
}

put_with() {
    "$kv_client" "$address" put name "$1" </dev/null 2>"$1.log"
}

list_with() {
    "$verbline" 9p ls "$address" / --key-file "$1" >/dev/null 2>"$1.log"
}

as_client() {
    "$try" client || { cat client.log >&2 && false; }
}

# changes_keys TRY SERVER...: the three steps of docs/guides/security.md, and a bad file between them.
changes_keys() {
    local try=$1 key
    mkdir -m 777 values
    for key in old new; do "$verbline" keygen "$key" 2>/dev/null; done
    for key in first second client; do cp old "$key"; done
    : >server.log
    "${@:2}" >server.out 2>>server.log &
    server=$!
    await server.log '^listening on ' "$server"
    address=$(sed -n 's/^listening on //p' server.log)
    load calls as_client
    ! "$try" new || die 'it takes a key that it lacks'

    set_key second new && reloads ''
    until "$try" new; do sleep 0.02; done
    set_key client new && await_rounds 3

    set_key first new && echo nonsense >second
    reloads 'second.*the old keys stay in force'
    for key in old new; do "$try" "$key" || die "$(cat "$key.log")"; done

    set_key second new && reloads ''
    while "$try" old; do sleep 0.02; done
    has old.log 'different key'
    await_rounds 3
    none_failed
}

takes_at_most_four_keys() {
    "$verbline" keygen key 2>/dev/null
    exits 2 "$verbline" listen 127.0.0.1:0 --key-file={key,key,key,key,key}
    has client.log 'up to 4 times'
    exits 1 "$verbline" listen 127.0.0.1:0 --key-file={key,missing}
    has client.log missing
}

# under_systemd TRY SERVER...
under_systemd() {
    mkdir -m 777 values
    "$verbline" keygen client 2>/dev/null
    python3 "$parties" systemd "${@:2}" >notices.log 2>server.log &
    await notices.log '^READY=1$' $!
    address=$(head -n 1 notices.log)
    "$1" client || die "$(cat client.log)"
}

gives_up_at_the_deadline() {
    mkfifo input
    serve listen tcp://127.0.0.1:0
    "$verbline" connect "$address" --ack-deadline 300ms <input 2>client.log &
    exec 5>input
    await client.log '^connected' $!
    kill -STOP "$server"
    until grep -q stopped "/proc/$server/status"; do sleep 0.01; done
    echo unheard >&5
    ends 1 $! client.log
    has client.log 'acknowledged nothing'
}

two_keys=(--key-file first --key-file second)
run keeps_values keeps_values
run restarts restarts_under_load "$own_ip:0"
run restarts_on_tcp restarts_under_load "tcp://$own_ip:0"
run restarts_on_shm restarts_under_load "shm://daemon-$$"
run restarts_a_forwarder restarts_a_forwarder
run keys_of_kv changes_keys put_with "$kv_server" 127.0.0.1:0 values first second
run keys_of_echo changes_keys ping_with "$verbline" listen 127.0.0.1:0 --echo "${two_keys[@]}"
run keys_of_9p changes_keys list_with "$verbline" 9p serve values --listen 127.0.0.1:0 \
    --user $UID "${two_keys[@]}"
run systemd_kv under_systemd put_with "$kv_server" ADDRESS values client
run systemd_echo under_systemd ping_with "$verbline" listen ADDRESS --echo --key-file client
run systemd_9p under_systemd list_with "$verbline" 9p serve values --listen ADDRESS --key-file client
run takes_at_most_four_keys takes_at_most_four_keys
run gives_up_at_the_deadline gives_up_at_the_deadline
finish
