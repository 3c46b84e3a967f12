#!/usr/bin/env bash
# Tests the command and the examples over shared memory and loopback TCP: host.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

shm=shm://verbline-test-$$
tcp=tcp://127.0.0.1:0
best=127.0.0.1:0

# ---- The command line ----

# refuses REGEX ARGUMENT...
refuses() {
    exits 2 "$verbline" "${@:2}"
    has client.log "$1"
    same client.out /dev/null
}

wrong_usage() {
    refuses '^Usage:'
    refuses 'verbline bench rate' bench
    refuses "unknown command 'dial'" dial "$best"
    refuses "unknown command 'bench speed'" bench speed "$best"
    refuses "unknown option '--fast'" connect "$best" --fast
    refuses "unknown option '--verb'" connect "$best" --verb
    refuses "unknown option '--cou=1'" ping "$best" --cou=1
    refuses "unknown option '--cou'" ping "$best" --cou
    refuses 'verbose takes no value' ping "$best" -vh
    refuses "'--json' is extra" ping -- "$best" --json
    refuses "'-' is extra" ping "$best" -
    POSIXLY_CORRECT=1 refuses 'connect has no option --echo' connect "$best" --echo
    refuses 'connect has no option --echo' connect "$best" --echo
    refuses 'listen needs an address' listen
    refuses "'more' is extra" ping "$best" more
    refuses 'count takes a whole number' ping "$best" -c
    refuses 'count takes a whole number' ping "$best" -c 0
    refuses 'count takes a whole number' ping "$best" -c 99999999999
    refuses 'size takes a size' bench rate "$best" --size 4x
    refuses 'time takes a time' bench rate "$best" --time=soon
    refuses 'json takes no value' ping "$best" --json=1
    refuses 'port' connect 127.0.0.1
    refuses 'port' listen 127.0.0.1:65536
    refuses 'pigeon' connect pigeon://127.0.0.1:1
}

suggestions() {
    refuses "unknown command 'conect' \(did you mean 'connect'\?\)" conect "$best"
    refuses "unknown command 'pnig' \(did you mean 'ping'\?\)" help pnig
    refuses "did you mean 'bench latency'" latency "$best"
    refuses "did you mean 'bench bandwidth'" bench bandwith "$best"
    refuses "did you mean '--version'" version
    refuses "unknown command 'dial'$" dial "$best"
    refuses "did you mean '--key-file'" connect "$best" --key_file=key
    refuses "did you mean '--timeout'" --tiemout 1s ping "$best"
    refuses "did you mean '--json'" ping "$best" -json
    refuses "unknown option '--ecoh'$" connect "$best" --ecoh
    has client.log "^Try 'verbline connect --help'"
    exits 0 env VERBLINE_PATH=tcp VERBLINE_MTU=1024 VERBLINE_log=info $'VERBLINE_\e[2J=1' \
        VERBLINE_PATHS=tcp "$verbline" keygen key
    same <(LC_ALL=C sort client.log | sed 's/^verbline: ignoring the unknown variable //') - <<'END'
VERBLINE_?[2J
VERBLINE_MTU (did you mean 'VERBLINE_RDMA_MTU'?)
VERBLINE_PATH (did you mean 'VERBLINE_PATHS'?)
VERBLINE_log (did you mean 'VERBLINE_LOG'?)
END
}

values_as_people_write_them() {
    serve listen "$tcp" --echo --liveness off --resume 1m30s
    VERBLINE_HELPER=off VERBLINE_SPIN_US=off VERBLINE_RESUME=off \
        exits 0 "$verbline" ping "$address" -c 1 --timeout 50sec --size 1Mi --json
    has client.out '"size": 1048576,'
}

# has_own_help WORD...: and so has each command that its page lists.
has_own_help() {
    local name
    exits 0 "$verbline" "$@" --help
    same client.log /dev/null
    same client.out <("$verbline" help "$@")
    has client.out "^Usage: verbline $*"
    has <(sed '1,/^Examples:/d' client.out) "verbline $*"
    same <(awk 'length > 80 || /^  (-.,|   ) --/ && !/--[a-z-]+( [A-Z]+)?  /' client.out) /dev/null
    for name in $(sed -nE '/^Commands:/,/^$/s/^  (\w+) .*/\1/p' client.out | xargs); do
        has_own_help "$@" "$name"
    done
    echo "$*" >>pages
}

help_and_version() {
    has_own_help
    has pages '^bench rate$'
    [ "$("$verbline" help | wc -l)" -le 24 ] || die "the top page does not fit a screen"
    same <("$verbline" help keygen | grep -oP '^  (-.,|   ) \K--\S+' | xargs) \
        <(echo --verbose --help --version)
    exits 0 "$verbline" --version
    has client.out '^verbline [0-9]+\.[0-9]+\.[0-9]+$'
}

verbose() {
    serve listen "$tcp" --echo
    exits 0 "$verbline" ping "$address" -c1
    [ "$(wc -l <client.log)" = 1 ] || die "more than the path was said: $(cat client.log)"
    exits 0 "$verbline" -v ping "$address" -c1
    has client.log '^verbline: '
}

# ---- listen and connect ----

over_ipv6() {
    grep -qs ' lo$' /proc/net/if_inet6 || skip "loopback has no IPv6 address"
    transfer 'tcp://[::1]:0' tcp
}

only_tcp() {
    VERBLINE_PATHS=tcp exec "$@"
}

# falls_to_tcp SERVER_WAY CLIENT_WAY
falls_to_tcp() {
    transfer "$best" tcp "$@"
    has client.log '^  not shm: .'
    has client.log '^  not rdma: .'
    has server.log '^  not shm: .'
    has server.log '^  not rdma: .'
}

with_file_limit() {
    ulimit -f 1000 && exec "$@"
}

# The dialler makes the shared memory, which counts as a file.
file_limit_means_tcp() {
    serve listen "$best" --echo
    exits 0 with_file_limit "$verbline" ping "$address" -i 100ms
    has client.log '^connected via tcp '
    has client.log '^  not shm: .*ulimit -f'
    exits 0 with_file_limit "$build/examples/blocking_client" "$address" # it does not ignore SIGXFSZ
}

# Root listens, and another user dials.
names_other_users() {
    [ "$UID" = 0 ] || skip "changing user takes root"
    local other=(setpriv --reuid 12345 --regid 12345 --clear-groups "$verbline" ping)
    serve listen "$shm-closed" --echo
    exits 1 "${other[@]}" "$address" --users root
    serve listen "$shm-open" --echo --users 54321,12345
    exits 1 "${other[@]}" "$address"
    has client.log user
    exits 0 "${other[@]}" "$address" --users root
    has client.log '^connected via shm '
    refuses no-such-user listen "$shm" --users no-such-user
}

no_device_here() {
    ! compgen -G '/sys/class/infiniband/*' >/dev/null || skip "this machine has an RDMA device"
}

no_device_means_tcp() {
    no_device_here
    transfer "$best" tcp without_shm
    has client.log '^  not rdma: .*RDMA device'
}

# With an hour to connect, only a prompt failure ends this test.
no_device_fails_rdma() {
    no_device_here
    exits 1 "$verbline" connect rdma://127.0.0.1:7471 --timeout 60m
    has client.log 'RDMA device'
    exits 1 "$verbline" listen rdma://127.0.0.1:0
    has client.log 'RDMA device'
}

nobody_listening() {
    serve listen "${1/127.0.0.1/$own_ip}"
    kill -TERM "$server"
    ends 0 "$server" server.log
    exits 1 "$verbline" connect "$address"
    has client.log 'listening'
}

address_in_use() {
    serve listen "$tcp"
    exits 1 "$verbline" listen "$address"
    has client.log 'in use'
}

silent_listener() {
    serve listen "$tcp"
    kill -STOP "$server"
    exits 1 "$verbline" connect "$address" --timeout 100ms
    has client.log '100 ms'
}

through_pipes() {
    serve listen "$1" --echo
    set -o pipefail
    tail -c +1 "$up" | "$verbline" connect "$address" 2>client.log | cmp - "$up" ||
        die "$(cat client.log)"
}

nothing_either_way() {
    serve listen "$1"
    exits 0 "$verbline" connect "$address"
    ends 0 "$server" server.log
    same client.out /dev/null
    same server.out /dev/null
}

closed_descriptors() {
    start "$down" server.out "$verbline" listen "$tcp"
    "$verbline" connect "$address" <&- 2>&- >client.out || die "failed with no input and no log"
    same "$down" client.out
    ends 0 "$server" server.log

    start "$down" server.out "$verbline" listen "$tcp"
    "$verbline" connect "$address" >&- 2>client.log &
    ends 1 $! client.log
    has client.log 'cannot write to standard output'
}

# The sender's input stays open, so it cannot have finished when the receiver fails.
output_fails() {
    start /dev/null /dev/full "$verbline" listen "$1"
    hold_open
    echo hello >&3
    ends 1 "$server" server.log
    has server.log 'cannot write to standard output: No space'
    ends 1 "$client" client.log
}

# Connects with descriptor 3 as the client's input, and sets $client.
hold_open() {
    mkfifo input
    "$verbline" connect "$address" <input >client.out 2>client.log &
    client=$!
    exec 3>input
    await client.log '^connected via' "$client"
    await server.log '^connected via' "$server"
}

# As under ssh's ProxyCommand: the input stays open until the output has ended.
# ends_its_output pipe|socket connect|listen
ends_its_output() {
    python3 - "$1" "$2" "$verbline" <<'END'
import os, socket, subprocess, sys
kind, near_command, verbline = sys.argv[1:]
if kind == "pipe":
    (stdin, to_near), (from_near, stdout) = os.pipe(), os.pipe()
else:
    to_near, stdin = (end.detach() for end in socket.socketpair())
    from_near, stdout = to_near, os.dup(stdin)
with open("greeting", "w") as file:
    file.write("goodbye")
near, far = dict(stdin=stdin, stdout=stdout), dict(stdin=open("greeting"), stdout=open("got", "w"))
listens, dials = (near, far) if near_command == "listen" else (far, near)
server = subprocess.Popen([verbline, "listen", "127.0.0.1:0"], stderr=subprocess.PIPE, **listens)
address = server.stderr.readline().split()[-1]
client = subprocess.Popen([verbline, "connect", address], **dials)
os.close(stdin), os.close(stdout)
assert open(from_near, closefd=False).read() == "goodbye"
os.write(to_near, b"last words")
os.close(to_near)
assert (client.wait(), server.wait(), open("got").read()) == (0, 0, "last words")
END
}

# wakes PID...: how often their threads have gone to sleep.
wakes() {
    local pid
    for pid; do cat /proc/"$pid"/task/*/status; done | awk '/^voluntary/ { n += $2 } END { print n }'
}

# The kernel checks an idle path, so nothing has to be done. A terminal shows progress, then rests.
idle_commands_sleep() {
    local all=() command words now=0 last=-1
    for command in 'listen --echo --threads 2' 'bench serve' "9p serve $work --read-only --listen" \
        'listen --metrics 127.0.0.1:0'; do
        read -ra words <<<"$command"
        serve "${words[@]}" "$best"
        all+=("$server")
        [[ $command == *echo* ]] || continue
        "$verbline" ping "$address" -i 60m >ping.out 2>ping.log &
        all+=($!)
        await ping.out seq=1 $!
    done
    serve forward "$tcp" "$address"
    mkfifo input
    { echo hello && sleep "$patience"; } >input &
    on_terminal "echo \$\$ >pid; exec $verbline connect $address <input" 'sent [0-9.]+ MiB'
    all+=("$server" "$(<pid)")
    for _ in {1..10}; do
        last=$now now=$(wakes "${all[@]}")
        ((now != last)) || return 0
        sleep 1
    done
    die "they woke $((now - last)) times in a second"
}

# Processor time so far, in clock ticks.
ticks() {
    awk '{ print $14 + $15 }' "/proc/$1/stat"
}

# rests PID PID: whether the two together take little processor time in half a second.
rests() {
    local before=$(($(ticks "$1") + $(ticks "$2")))
    sleep 0.5
    (($(ticks "$1") + $(ticks "$2") - before < 20))
}

# The client's output is a pipe that nobody reads until its whole input has arrived.
blocked_output() {
    local flags
    cat "$up" "$up" "$up" >flood
    start flood server.out "$verbline" listen "$1"
    mkfifo output
    "$verbline" connect "$address" <"$up" >output 2>client.log &
    client=$!
    exec 3<output
    until cmp -s "$up" server.out; do sleep 0.02; done

    # At first they may still be filling their buffers.
    rests "$client" "$server" || rests "$client" "$server" || die "it spins while it waits"
    flags=$(awk '/^flags/ { print $2 }' /proc/"$client"/fdinfo/1)
    ((!(flags & 04000))) || die "standard output was made non-blocking"
    (($(awk '/^pos/ { print $2 }' /proc/"$server"/fdinfo/0) < $(stat -c %s flood))) ||
        die "the sender was not held back"

    same flood - <&3
    ends 0 "$client" client.log
    ends 0 "$server" server.log
}

# One client sends and never reads: it must stall, and only it.
# echo_holds_back COMMAND...
echo_holds_back() {
    start /dev/null server.out "$@"
    cat "$up" "$up" "$up" "$up" "$up" >flood
    mkfifo output
    "$verbline" connect "$address" <flood >output 2>stalled.log &
    client=$!
    exec 3<output
    local position=0 last=-1
    until ((position > 0 && position == last)); do
        sleep 0.1
        last=$position position=$(awk '/^pos/ { print $2 }' /proc/"$client"/fdinfo/0)
    done
    ((position < $(stat -c %s flood))) || die "the sender was not held back"
    exits 0 "$verbline" ping "$address"
    same flood - <&3
    ends 0 "$client" stalled.log
}

takes_one_connection() {
    serve listen "$best"
    hold_open
    mv client.log first.log
    exits 1 "$verbline" connect "$address"
    has client.log 'takes one connection'
    echo first >&3
    exec 3>&-
    ends 0 "$client" first.log
    ends 0 "$server" server.log
    has server.out '^first$'
}

# cut_short ADDRESS SIGNAL
cut_short() {
    serve listen "$1"
    hold_open
    kill "-$2" "$client"
    ends 1 "$server" server.log
    has server.log '^verbline: .'
    case $2 in
    INT) ends 1 "$client" client.log ;;
    HUP) ends 129 "$client" client.log && has server.log abort ;;
    esac
}

stops_while_output_is_blocked() {
    start "$down" server.out "$verbline" listen "$tcp"
    mkfifo output
    "$verbline" connect "$address" >output 2>client.log &
    client=$!
    exec 3<output
    head -c 1 <&3 >/dev/null
    kill -TERM "$client"
    ends 1 "$client" client.log
    has client.log 'interrupted'
}

servers_stop_cleanly() {
    local signal command words
    for signal in INT TERM; do
        for command in listen 'listen --echo' 'bench serve'; do
            read -ra words <<<"$command"
            serve "${words[@]}" "$best"
            kill -"$signal" "$server"
            ends 0 "$server" server.log
        done
    done
}

# on_terminal COMMAND REGEX: runs a shell command on a terminal until that shows REGEX.
on_terminal() {
    command -v script >/dev/null || skip "script is not installed"
    mkfifo keys
    script -qefc "$1" /dev/null <keys >terminal.log &
    client=$!
    exec 4>keys
    await terminal.log "$2" "$client"
}

connect_shows_progress() {
    serve listen "$tcp"
    mkfifo input
    { cat "$up" && sleep "$patience"; } >input &
    on_terminal "exec $verbline connect $address <input" 'sent [0-9.]+ MiB, .* MiB/s'
    ! grep -q MiB server.log || die "progress was written to a file"
}

bench_shows_progress() {
    serve bench serve "$tcp"
    on_terminal "exec $verbline bench rate $address --time 60m" 'rate: [0-9.]+ s of'
    printf '\3' >&4
    ends 1 "$client" terminal.log
    has terminal.log 'interrupted'
}

typed_input() {
    serve listen "$tcp"
    on_terminal "exec $verbline connect $address" 'connected via tcp'
    printf 'typed\n\4' >&4
    ends 0 "$client" terminal.log
    ends 0 "$server" server.log
    has server.out '^typed$'
}

# ---- ping, bench and doctor ----

ping_json() {
    serve listen "$shm" --echo
    exits 0 "$verbline" ping "$address" -c 7 -i 1ms --json
    has client.out '"path": "shm".*"round_trips": 7,'
    has_figures min_rtt_us mean_rtt_us max_rtt_us half_rtt_us
}

ping_sums_up_when_stopped() {
    serve listen "$tcp" --echo
    "$verbline" ping "$address" -c 2 -i 60m >client.out 2>client.log &
    await client.out 'seq=1' $!
    kill -INT $!
    ends 0 $! client.log
    has client.out '^1 round trips'
}

ping_checks_the_echo() {
    printf '%064d' 0 >wrong
    start wrong server.out "$verbline" listen "$tcp"
    exits 1 "$verbline" ping "$address"
    has client.log 'differs from what was sent'
}

# ping_new_listener OPTION...: a plain listen takes one connection.
ping_new_listener() {
    serve listen "$tcp"
    exec "$verbline" ping "$address" "$@"
}

ping_needs_an_echo() {
    times_out 'no echo .*listen --echo' ping_new_listener
}

bench_needs_its_server() {
    serve listen "$best" --echo
    exits 1 "$verbline" bench rate "$address"
    has client.log 'not .verbline bench serve'
}

bench_limits() {
    serve bench serve "$shm"
    exits 1 "$verbline" bench bandwidth "$address" --size 65MiB
    has client.log 'too long'
    exits 1 "$verbline" bench latency "$address" --cpu 100000
    has client.log 'processor 100000'
    bench shm mib_per_s bandwidth --size 64MiB
    bench shm mib_per_s bandwidth --size 1
    bench shm half_rtt_us latency --size 1MiB
}

# bench_transfers ADDRESS PATH DIRECT
bench_transfers() {
    local test
    serve bench serve "$1"
    for test in read write; do
        bench "$2" 'transfers_per_s mib_per_s' "$test"
        has client.out "\"size\": 1048576,.*\"at_once\": 16, \"direct\": $3,"
        bench "$2" transfers_per_s "$test" --size 3 -c 1024
        bench "$2" transfers_per_s "$test" --size 1001 --ranges 3000
        has client.out "\"ranges\": 3000, \"rails\": 1, \"at_once\": 1, \"direct\": $3,"
    done
    exits 2 "$verbline" bench read "$address" -c 1025
    exits 2 "$verbline" bench read "$address" --ranges 0
    exits 2 "$verbline" bench write "$address" --size 16KiB --ranges 65537
    has client.log 'at most 1GiB'
}

bench_lends() {
    serve bench serve "$best"
    bench shm half_rtt_us latency --size 4MiB --lend
    has client.out '"lent": true'
    bench shm half_rtt_us latency --size 4MiB
    has client.out '"lent": false'
    VERBLINE_PATHS=tcp bench tcp half_rtt_us latency --size 4MiB --lend
    has client.out '"lent": false'
}

tcp_rails_are_shown() {
    serve bench serve "$tcp"
    bench tcp transfers_per_s write --size 16KiB --ranges 500 --rails 3
    has client.out '"rails": 3,'
    exits 0 "$verbline" doctor "$address" --rails 3
    [ "$(grep -c "^  rail: .* to ${address#*//}$" client.out)" = 3 ] || die "$(<client.out)"
    exits 2 "$verbline" bench read "$address" --rails 9
}

# bench_beside_idle ADDRESS PATH
bench_beside_idle() {
    local sockets
    ulimit -Sn 100
    serve bench serve "$1"
    sockets=$(descriptors "$server" 'socket:*')
    bench "$2" messages_per_s rate --idle 300
    has client.out '"idle": 300, "idle_on_path": 300'
    bench "$2" connects_per_s connect --idle 2 -c 1
    has client.out '"at_once": 1,'
    await_sockets "$server" "$sockets"
    prlimit --pid "$server" --nofile=100:100
    exits 1 "$verbline" bench latency "$address" --idle 300
    has client.log '^[1-9][0-9] of 300 idle'
    has client.log 'the listener is out of descriptors'
}

# The client names its path once the idle connections have had their echoes. It has one more itself.
bench_holds_one_descriptor_each() {
    local before added
    serve bench serve "$tcp"
    before=$(descriptors "$server")
    "$verbline" bench latency "$address" --idle 50 --time 60m >client.out 2>client.log &
    await client.log '^connected via tcp' $!
    added=$(($(descriptors "$server") - before))
    [ "$added" = 51 ] || die "51 connections take $added descriptors"
}

bench_pins() {
    local cpu
    cpu=$(sed -n 's/^Cpus_allowed_list:.*\b\([0-9]\+\)$/\1/p' /proc/self/status)
    serve bench serve "$tcp" --cpu "$cpu"
    has /proc/"$server"/status "^Cpus_allowed_list:\s$cpu$"
}

bench_loses_its_server() {
    serve bench serve "$1"
    "$verbline" bench bandwidth "$address" --time 60m >client.out 2>client.log &
    await client.log '^connected via' $!
    kill -TERM "$server"
    ends 0 "$server" server.log
    ends 1 $! client.log
    has client.log '^verbline: .'
    same client.out /dev/null
}

doctor_without_device() {
    no_device_here
    exits 1 "$verbline" doctor
    has client.out 'fault: there is no RDMA device'
    has client.out 'cure: .*rdma link add'
    exits 1 with_64k_locked "$verbline" doctor
    has client.out 'locked-memory limit: 64 KiB$'
    has client.out 'cure: .*ulimit -l'
}

# lacks_library NAME
lacks_library() {
    local cure="without $1\.so\.1 \(install ${1}1"
    no_device_here
    unshare --map-root-user --mount true 2>/dev/null || skip "it needs a mount namespace"
    why=$cure transfer "$best" tcp "without_$1"
    has client.log "^  not rdma: .*$cure"
    has server.log "^  without rdma: .*$cure"
    start /dev/null server.out without_library "$1" "$verbline" listen "$shm" --echo
    exits 0 without_library "$1" "$verbline" ping "$address" -c 1
    has client.out ' via shm: '
    exits 1 "without_$1" "$verbline" listen rdma://127.0.0.1:0
    has client.log "$cure"
    exits 1 "without_$1" "$verbline" connect rdma://127.0.0.1:1
    has client.log "$cure"
    exits 1 "without_$1" "$verbline" doctor
    has client.out "^library: $1\.so\.1 cannot be loaded"
    has client.out "cure: +install ${1}1"
}

doctor_tries_each_path() {
    no_device_here
    serve listen "$own_ip:0" --echo
    exits 0 "$verbline" doctor "$address"
    doctor_says shm 'works: a message of 1048576 bytes'
    doctor_says shm '^  trying shm at '
    ! grep 'passed over' client.out || die 'the doctor forbade that path itself'
    doctor_says rdma 'stops at .+: .*RDMA device'
    doctor_says tcp 'works: a message of 1048576 bytes'
    kill -TERM "$server"
    ends 0 "$server" server.log
    exits 1 "$verbline" doctor "tcp://$address"
    doctor_says tcp 'stops at .+: .*listening'
}

json_parses() {
    command -v jq >/dev/null || skip "jq is not installed"
    serve bench serve "$best"
    parses '.paths | map(.path) == ["shm", "rdma", "tcp"] and .[2].ok' doctor
    parses '.min_rtt_us <= .mean_rtt_us and .mean_rtt_us <= .max_rtt_us' ping
    parses '.p50_us <= .p99_us' bench latency --time 20ms
    parses '.messages_per_s * 64 / 1048576 / .mib_per_s | . > 0.99 and . < 1.01' \
        bench rate --time 20ms
    parses '.connects > 0' bench connect --time 20ms
}

# parses JQ_CONDITION ARGUMENT...
parses() {
    exits 0 "$verbline" "${@:2}" "$address" --json
    jq -e "$1" client.out >/dev/null || die "not $1: $(cat client.out)"
}

run wrong_usage wrong_usage
run help_and_version help_and_version
run suggestions suggestions
run values_as_people_write_them values_as_people_write_them
run verbose verbose
for address in "$shm" "$tcp"; do
    path=${address%%:*}
    run file_over_"$path" transfer "$address" "$path"
    run echo_over_"$path" echoes "$address" "$path"
    run bench_over_"$path" benchmarks "$address" "$path"
    run bench_beside_idle_"$path" bench_beside_idle "$address" "$path"
    run examples_over_"$path" examples "$address" "$path"
    for test in nobody_listening through_pipes nothing_either_way output_fails blocked_output \
        bench_loses_its_server; do
        run ${test}_"$path" $test "$address"
    done
    run echo_holds_back_"$path" echo_holds_back "$verbline" listen --echo "$address"
    run example_holds_back_"$path" echo_holds_back "$build/examples/echo_server" "$address"
    for end in server client; do
        for way in full_disk dead_pipe failing_close; do
            run ${way}_of_${end}_"$path" sender_hears_of $way $end "$address"
        done
    done
    run interrupted_"$path" cut_short "$address" INT
    run killed_"$path" cut_short "$address" KILL
done
for end in server client; do
    run size_limit_of_$end sender_hears_of size_limit $end $tcp
done
run file_limit_means_tcp file_limit_means_tcp
run hung_up cut_short "$tcp" HUP
for kind in pipe socket; do
    run connect_ends_its_$kind ends_its_output $kind connect
    run listen_ends_its_$kind ends_its_output $kind listen
done
run bench_transfers_shm bench_transfers "$shm" shm true
run bench_transfers_tcp bench_transfers "$tcp" tcp false
run bench_lends bench_lends
run tcp_rails_are_shown tcp_rails_are_shown
run file_rises_to_shm transfer $best shm
run file_by_name transfer localhost:0 shm
run file_over_ipv6 over_ipv6
run listener_allows_only_tcp falls_to_tcp only_tcp plainly
run dialler_allows_only_tcp falls_to_tcp plainly only_tcp
run without_libibverbs lacks_library libibverbs
run without_librdmacm lacks_library librdmacm
for test in no_device_means_tcp no_device_fails_rdma address_in_use silent_listener \
    closed_descriptors takes_one_connection stops_while_output_is_blocked servers_stop_cleanly \
    connect_shows_progress bench_shows_progress typed_input ping_json ping_sums_up_when_stopped \
    ping_checks_the_echo ping_needs_an_echo bench_needs_its_server bench_limits bench_pins \
    bench_holds_one_descriptor_each doctor_without_device doctor_tries_each_path json_parses \
    idle_commands_sleep names_other_users; do
    run $test $test
done
finish
