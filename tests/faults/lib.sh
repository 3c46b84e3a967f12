# shellcheck shell=bash
# shellcheck disable=SC2034 # the tests use them
# Steps for tests that both hosts run together. Sourced with BUILD SHARED_FOLDER HOST.
#
# With the cables out the hosts cannot talk, so they keep in step by files in the shared folder.
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

shared=$(realpath "$2") host=$3 peer=a
[ "$host" = b ] || peer=b
fault=$(realpath "$(dirname "$0")/fault")
ips=(198.51.100.1 203.0.113.1) # the listener's, which is A
patience=300 wait_limit=60
step=0 port=7000 liveness=2s resume=2m

mkfifo "$work/never"
exec {never}<>"$work/never"

# Starting a program is slow under emulation, so the waits start none.
nap() {
    read -rt "$1" -u "$never" || :
}

fail() {
    { cat "/proc/${end:-0}"/task/*/{syscall,stack} && rdma resource show qp; } 2>&1 |
        sed 's/^/# /' >>"$log"
    die "host $host: $*; its log ends: $(grep -av '^#' "$log" | tail -n 8)"
}

eventually() {
    local limit=$((SECONDS + wait_limit))
    until "$@"; do
        [ ! -e "$shared/$name.$peer.ended" ] || "$@" || die "host $peer failed"
        [ $SECONDS -lt $limit ] || fail "waited in vain for: $*"
        nap 0.1
    done
}

# on HOSTS COMMAND...: a, b or ab run it, and neither host goes on before they have.
on() {
    step=$((step + 1))
    if [[ $1 == *$host* ]]; then
        echo "# $EPOCHREALTIME ${*:2}" >>"$log"
        "${@:2}" || fail "failed: ${*:2}"
    fi
    : >"$shared/$name.$host.$step"
    wait_limit=$patience eventually test -e "$shared/$name.$peer.$step"
}

fault() {
    nice -n -20 timeout $wait_limit "$fault" "$@"
}

record() {
    local line
    while IFS= read -r line; do echo "$EPOCHREALTIME $line"; done >>"$log"
}

# The steps in the log quote what they look for, so they must not count.
logged() {
    local line text=''
    while IFS= read -r line; do
        [[ $line == '#'* ]] || text+=$line$'\n'
    done <"$log"
    [[ $text =~ $1 ]]
}

# ---- Paths, named by kind and link: rdma0, rdma1, tcp0, tcp1 ----

# From the library's log, since the command names only the last of two quick changes.
read_paths() {
    local line
    paths=''
    while read -r line; do
        case $line in
        *'connected to 198.51.100.'*) paths+=" ${line##* }0" ;;
        *'connected to 203.0.113.'*) paths+=" ${line##* }1" ;;
        esac
    done <"$log"
}

is_on() {
    read_paths
    [[ $paths =~ \ ($1)$ ]] && return
    kill -0 "$end" 2>/dev/null || fail "it ended after the paths$paths"
    return 1
}

reaches() {
    on ab eventually is_on "$1"
    [[ $paths != *rdma? ]] || eventually logged "connected via rdma [[:print:]]* on (rxe|siw)${paths: -1}"
}

has_moved() {
    read_paths
    [[ ${paths#"$before"} == ' '*' '* ]]
}

# Under emulation either link can come up first, so tests speak of $first and $second.
settles_on() {
    reaches "$1."
    first=${paths: -1} second=$((1 - first)) before=${paths% *}
}

# took REGEX: the paths since it settled. "~" stands for a stay on TCP while RDMA comes up.
took() {
    local stay=''
    [ "$scheme" != best ] || stay='(tcp. )?'
    read_paths
    [[ ${paths#"$before"} =~ ^\ ${1//\~/$stay}$ ]] || fail "it took$paths, not $1"
}

# ---- The transfer: both ends send numbers, without end, until `completes` ----

# launch INPUT OUTPUT ARGUMENT...
launch() {
    "$verbline" "${@:3}" --liveness "$liveness" --resume "$resume" -v <"$1" >"$2" 2> >(record) &
    end=$!
}

address() {
    [ "$scheme" = best ] || printf %s:// "$scheme"
    echo "$1:$port"
}

open_end() {
    mkfifo numbers copy input output
    cksum <copy >"$shared/$name.$host.sent" &
    sent_sum=$!
    cksum <output >"$shared/$name.$host.received" &
    received_sum=$!
    tee -p copy <numbers >input &
    launch input output "$@"
    exec {feed}>numbers
}

# connects [LISTENER_IP]
connects() {
    on a open_end listen "$(address "${1:-0.0.0.0}")"
    on a eventually logged 'listening on'
    on b open_end connect "$(address "${ips[0]}")"
}

numbers() {
    if [ "$1" = a ]; then exec seq 1 inf; else exec seq 1000000000 inf; fi
}

starts_sending() {
    numbers "$host" >&"$feed" &
    source=$!
    exec {feed}>&-
}

# Sets $received and $arrived: the bytes that came out of the connection, and in by its cable.
count() {
    read -r _ received <"/proc/$received_sum/io" || fail "the transfer has ended"
    read -r arrived <"/sys/class/net/lab${paths: -1}/statistics/rx_bytes"
}

# has_counted RECEIVED ARRIVED
has_counted() {
    count
    [ "$received" -ge "$1" ] && [ "$arrived" -ge "$2" ]
}

receives_more() {
    local more=$((512 << 10))
    read_paths
    count
    eventually has_counted $((received + more)) $((arrived + more))
}

flows() {
    on ab receives_more
}

# begins [LISTENER_IP]: a transfer that is well under way, on the scheme's best kind of path.
begins() {
    connects "$@"
    settles_on "$kind"
    starts_sending
    flows
}

# A process that the shell has not reaped yet has ended too, though it still takes a signal.
has_ended() {
    local state
    ! read -r _ _ state _ 2>/dev/null <"/proc/$end/stat" || [ "$state" = Z ]
}

# ends_with STATUS
ends_with() {
    eventually has_ended
    wait "$end"
    local status=$?
    [ $status = "$1" ] || fail "status $status, not $1"
    wait "$received_sum"
}

completes() {
    on ab kill "$source"
    on ab ends_with 0
    on ab wait "$sent_sum"
    on ab diff "$shared/$name.$peer.sent" "$shared/$name.$host.received"
}

# ---- Running ----

# run_together SCHEME/TEST...: B reports, and A only its failures.
run_together() {
    local test
    dmesg -C
    for test; do
        name=${test/\//.} scheme=${test%/*} kind=rdma port=$((port + 1))
        [ "$scheme" != tcp ] || kind=tcp
        log=$work/$name.log
        : >"$log"
        run "$name" play "${test#*/}" >"$work/verdict"
        : >"$shared/$name.$host.ended"
        if [ "$host" = b ]; then cat "$work/verdict"; else grep '^FAIL' "$work/verdict"; fi
        { cat "$log" && dmesg -c; } >"$shared/$name.$host.log"
        until [ -e "$shared/$name.$peer.ended" ]; do nap 0.1; done
    done
    finish
}

play() {
    on ab fault mend
    "$1"
    on ab true
}
