# shellcheck shell=bash
# The harness of the command's tests. Sourced with the build folder as $1.
#
# A test is a function. It runs in a folder and a process group of its own, and whatever it prints
# is the reason that it failed. ONLY=REGEX picks tests by name.

build=$(realpath "${1:?the first argument is the build folder}")
work=$(mktemp -d)
failures=0 group=''
patience=120 # seconds; only a hang takes that long
trap '[ -z "$group" ] || kill -KILL -- "-$group" 2>/dev/null; rm -rf "$work"' EXIT
unset "${!VERBLINE_@}"

# In place of the default of 5 s, which an emulated device on a busy machine can miss.
patient=(--timeout 30s)
# For a port that is closed and then used again. On 127.0.0.1, another suite may take it meanwhile.
# shellcheck disable=SC2034 # for the suites
own_ip=127.$((128 + ($$ >> 16))).$(($$ >> 8 & 255)).$(($$ & 255))

# A copy, because an unprivileged user may not be able to reach the build folder.
chmod 755 "$work"
install "$build/verbline" "$work/verbline" || exit 1
verbline=$work/verbline

# Two real files of several megabytes that differ, one for each direction.
up=$work/up down=$work/down
for file in /boot/vmlinuz-* /usr/bin/cmake /usr/lib/gcc/*/*/cc1; do
    [ -r "$file" ] && [ "$(stat -Lc %s "$file")" -gt 5000000 ] && cp "$file" "$up" && break
done
[ -s "$up" ] || { echo "FAIL setup: found no large file to send" && exit 1; }
tail -c 3000001 "$up" >"$down"

# What the library says, as regular expressions.
# shellcheck disable=SC2034 # for the suites
{
    no_device='(RDMA device|/dev/infiniband)'
    no_rdma_listener='listening|no RDMA device answers|not a verbline RDMA listener'
    low_limit='locked-memory limit is 64 KiB'
}

die() {
    echo "$*"
    exit 1
}

skip() {
    echo "$*"
    exit 77
}

# A suite may name a file that counts a fault of the lab's, which no test can outlive.
lab_fault_counter=/dev/null

# watchdog LAB_FAULTS: ends the test when it is out of time, or when that count has risen.
watchdog() {
    local end=$((SECONDS + patience))
    while ((SECONDS < end)) && [ "$(<"$lab_fault_counter")" = "$1" ]; do sleep 5; done
    echo "it hung: $(tail -qn 3 ./*.log)"
    kill -KILL 0
}

# run NAME FUNCTION ARGUMENT...: a test that fails beside a fault of the lab's gets three tries.
run() {
    [[ $1 =~ ${ONLY:-} ]] || return 0
    local folder=$work/$1 status reason tries=${tries:-1} lab_faults
    lab_faults=$(<"$lab_fault_counter")
    mkdir "$folder"
    set -m
    (
        cd "$folder" || exit
        watchdog "$lab_faults" &
        "${@:2}"
    ) </dev/null >"$folder/reason" 2>&1 &
    group=$!
    set +m
    wait $group 2>/dev/null
    status=$?
    kill -KILL -- -$group 2>/dev/null
    group=''
    reason=$(<"$folder/reason")
    if ((status && tries < 3)) && [ "$(<"$lab_fault_counter")" != "$lab_faults" ]; then
        echo "again $1: ${lab_fault_counter##*/} rose, and then: ${reason//$'\n'/ | }"
        rm -rf "$folder"
        tries=$((tries + 1)) run "$@"
        return
    fi
    case $status in
    0) echo "ok $1" ;;
    77) echo "skip $1: $reason" ;;
    *) echo "FAIL $1: ${reason//$'\n'/ | }" && failures=$((failures + 1)) ;;
    esac
    rm -rf "$folder"
}

finish() {
    exit $((failures != 0))
}

# ---- Ways to start a program. Each replaces its shell, so that $! is the program. ----

plainly() {
    exec "$@"
}

# On HOST:PORT, this waits for shared memory where others may start on TCP.
only_shm() {
    VERBLINE_PATHS=shm exec "$@"
}

without_shm() {
    VERBLINE_PATHS=rdma,tcp exec "$@"
}

without_device_files() {
    local user=()
    [ $UID = 0 ] || user=(--map-root-user)
    without_shm unshare "${user[@]}" --mount \
        sh -c 'mount -t tmpfs none /dev/infiniband && exec "$@"' - "$@"
}

# without_library NAME COMMAND...: the command finds that library empty, and so cannot load it.
without_library() {
    local user=() file
    [ $UID = 0 ] || user=(--map-root-user)
    file=$(/sbin/ldconfig -p | awk -v name="$1.so.1" '$1 == name { print $NF; exit }')
    # shellcheck disable=SC2016 # for the inner shell
    exec unshare "${user[@]}" --mount sh -c 'mount --bind /dev/null "$0" && exec "$@"' "$file" "${@:2}"
}

without_libibverbs() {
    VERBLINE_PATHS=rdma,tcp without_library libibverbs "$@"
}

without_librdmacm() {
    VERBLINE_PATHS=rdma,tcp without_library librdmacm "$@"
}

# unprivileged KIB COMMAND...
unprivileged() {
    local user=()
    [ $UID != 0 ] || user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    ulimit -l "$1" && without_shm "${user[@]}" "${@:2}"
}

with_64k_locked() {
    unprivileged 64 "$@"
}

with_8m_locked() {
    unprivileged 8192 "$@"
}

# ---- Steps and assertions ----

# has FILE REGEX
has() {
    grep -Eq -- "$2" "$1" || die "$1 lacks /$2/: $(tail -n 12 "$1")"
}

same() {
    cmp "$1" "$2" || exit 1
}

# await FILE REGEX PID: waits until a running process has written a line.
await() {
    until grep -Eqs -- "$2" "$1"; do
        kill -0 "$3" 2>/dev/null || has "$1" "$2"
        sleep 0.02
    done
}

# start INPUT OUTPUT COMMAND...: starts a server, and sets $server and $address.
start() {
    : >server.log
    "${@:3}" <"$1" >"$2" 2>server.log &
    server=$!
    await server.log '^listening on ' $server
    address=$(sed -n 's/^listening on //p' server.log)
}

# serve ARGUMENT...: starts a verbline server that needs no input.
serve() {
    start /dev/null server.out "$verbline" "$@"
}

# ends STATUS PID LOG
ends() {
    wait "$2"
    local status=$?
    [ $status = "$1" ] || die "status $status, not $1, with $3: $(tail -n 12 "$3")"
}

# exits STATUS COMMAND...: its output is in client.out and client.log.
exits() {
    ("${@:2}") >client.out 2>client.log
    local status=$?
    [ $status = "$1" ] || die "status $status, not $1, from ${*:2}: $(tail -n 12 client.out client.log)"
}

# times_out REGEX COMMAND...: it connects, and then its --timeout runs out. The dial has the same
# time, so if that was too short for the dial, it gets more.
times_out() {
    local time
    for time in 300ms 5s 30s; do
        exits 1 "${@:2}" --timeout $time
        grep -q 'at the step' client.log || break
    done
    has client.log "$1"
}

# descriptors PID [PATTERN]
descriptors() {
    find "/proc/$1/fd" -lname "${2:-*}" 2>/dev/null | wc -l
}

# await_sockets PID COUNT: a server lets go of a connection some time after its client has ended.
await_sockets() {
    until [ "$(descriptors "$1" 'socket:*')" = "$2" ]; do sleep 0.02; done
}

# has_figures KEY...: client.out is JSON with a number above zero for each.
has_figures() {
    local key
    for key; do has client.out "^\{.*\"$key\": [0-9.]*[1-9][0-9.]*[,}]"; done
}

# ---- Tests that more than one suite runs ----

# A connection starts on TCP if a better path is slow to come up, as it may be under emulation. So
# each end's input is held back until its log names the path and, if $why is set, that reason for
# not using RDMA.
# once_settled LOG PATH FILE
once_settled() {
    local line="connected via $2 "
    [ -z "${why:-}" ] || line="^  not rdma: .*$why"
    until grep -Eqs -- "$line" "$1"; do sleep 0.1; done
    exec cat "$3"
}

# carried END PATH FILE: END, client or server, got the file and never left the path.
carried() {
    grep 'connected via' "$1.log" | tail -n 1 >last-path
    has last-path "connected via $2 "
    same "$3" "$1.out"
}

# listen_for_file ADDRESS PATH WAY
listen_for_file() {
    start <(exec 2>&- && once_settled server.log "$2" "$down") server.out \
        "$3" "$verbline" listen "$1" "${patient[@]}"
}

# send_file PATH WAY
send_file() {
    exits 0 "$2" "$verbline" connect "$address" "${patient[@]}" \
        < <(once_settled client.log "$1" "$up")
    carried client "$1" "$down"
}

# server_got_file PATH
server_got_file() {
    ends 0 "$server" server.log
    carried server "$1" "$up"
}

# transfer ADDRESS PATH [SERVER_WAY [CLIENT_WAY]]: a file each way at once.
transfer() {
    listen_for_file "$1" "$2" "${3:-plainly}"
    send_file "$2" "${4:-${3:-plainly}}"
    server_got_file "$2"
}

# ---- Ways for an end's output to fail. The first two do so only with the last byte. ----

size_limit() {
    exec prlimit --fsize=$(($(stat -c %s "$down") - 1)) "$@"
}

failing_close() {
    LD_PRELOAD=$build/tests/cli/libfailing_close.so exec "$@"
}

full_disk() {
    exec "$@" >/dev/full
}

dead_pipe() {
    exec "$@" > >(exec head -c 1 >/dev/null)
}

# sender_hears_of WAY RECEIVER ADDRESS [COMMAND...]: the output of the receiver, server or client,
# fails. The command may put something in front of $address.
sender_hears_of() {
    local -A way=([server]=plainly [client]=plainly [$2]=$1)
    local -A input=([server]=sent [client]=sent [$2]=/dev/null)
    # So little that it is all acknowledged before the first write.
    if [ "$1" = full_disk ]; then echo hello >sent; else ln "$down" sent; fi
    start "${input[server]}" server.out "${way[server]}" "$verbline" listen "$3" "${patient[@]}"
    "${@:4}"
    exits 1 "${way[client]}" "$verbline" connect "$address" "${patient[@]}" <"${input[client]}"
    ends 1 "$server" server.log
    has "$2.log" '^verbline: cannot write to standard output: '
}

# echoes ADDRESS PATH
echoes() {
    serve listen "$1" --echo "${patient[@]}"
    exits 0 "$verbline" connect "$address" "${patient[@]}" <"$up"
    has client.log "^connected via $2 "
    same "$up" client.out
    exits 0 "$verbline" ping "$address" -c 3 --size 100k "${patient[@]}"
    has client.out "^102400 bytes via $2: seq=3 "
    has client.out '^3 round trips'
    kill -TERM "$server"
    ends 0 "$server" server.log
}

# benchmarks ADDRESS PATH
benchmarks() {
    serve bench serve "$1" "${patient[@]}"
    bench "$2" 'half_rtt_us p50_us p99_us' latency
    bench "$2" 'messages_per_s mib_per_s' rate
    has client.out '"batch": false'
    bench "$2" 'messages_per_s mib_per_s' rate --batch
    has client.out '"batch": true'
    bench "$2" 'messages_per_s mib_per_s' bandwidth
    has client.out '"size": 1048576,'
    bench "$2" connects_per_s connect
    kill -INT "$server"
    ends 0 "$server" server.log
}

# bench PATH KEYS ARGUMENT...
bench() {
    local keys
    read -ra keys <<<"$2"
    exits 0 "$verbline" bench "${@:3}" "$address" --time 50ms --json "${patient[@]}"
    has client.out "\"path\": \"$1\""
    has_figures "${keys[@]}"
}

# examples ADDRESS PATH
examples() {
    start /dev/null server.out "$build/examples/echo_server" "$1"
    exits 0 "$build/examples/blocking_client" "$address"
    has client.out '^hello$'
    exits 0 "$build/examples/epoll_client" "$address"
    same client.out <(printf 'tick %d\n' 1 2 3)
    exits 0 "$verbline" connect "$address" "${patient[@]}" <"$up"
    has client.log "^connected via $2 "
    same "$up" client.out
    kill "$server" && wait "$server"

    start /dev/null server.out "$build/examples/one_sided" serve "$1"
    exits 0 "$build/examples/one_sided" write "$address" 'written from afar'
    has server.out '^written from afar$'
}

# doctor_says PATH REGEX: the part of the doctor's report about one path has such a line.
doctor_says() {
    awk -v path="$1" '/^path / { ours = $2 == path } ours' client.out >"doctor-$1"
    has "doctor-$1" "$2"
}

# selftest_passed ROUTE: the report has it as passed, with its messages, its memory and its figures.
selftest_passed() {
    sed -En "/^$1: passed$/,/^[^ ]/p" client.out >route
    has route '^  passed: empty, inline, one buffer, several buffers, offered, in place, reads, writes,'
    [ "$1" = shm ] || has route '^  passed: .* resume, revocation,'
    has route '^  latency: [0-9.]+ us'
    has route '^  write bandwidth: [0-9.]+ MiB/s'
}

# Only a version may look like an IP address.
has_no_address() {
    sed -E 's/(kernel"?: "?(Linux )?|firmware("?: "| ))[^ ]*//g' client.out >versionless
    ! grep -Eiw '([0-9]+\.){3}[0-9]+|([0-9a-f]{0,4}:){2}[0-9a-f]+|[0-9a-f]{12,}' versionless ||
        die 'that has an address'
    ! grep -Eo '(failed: |available: |"reason": ")[^"]*' client.out |
        grep -Fiw -e localhost -e "$HOSTNAME" || die 'that has a host name'
}
