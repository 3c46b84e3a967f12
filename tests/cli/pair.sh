#!/usr/bin/env bash
# Tests the command between two lab hosts:
#
#   tools/lab --pair 'tests/cli/pair.sh BUILD_DIR a' 'tests/cli/pair.sh BUILD_DIR b'
#
# B runs the tests and reports. A does what B asks over a TCP connection, and answers in lines.
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] ||
    { echo "FAIL pair: it removes devices, so only the lab may run it" && exit 1; }
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

a0=198.51.100.1 a1=203.0.113.1 a0_ipv6='[2001:db8:0::1]'
control=tcp://$a0:7000

# Gives the device of link 0 or 1 up for good, so tests that do so come last.
remove_device() {
    local device
    for device in /sys/class/infiniband/*"$1"; do
        [ ! -e "$device" ] || rdma link delete "${device##*/}" || exit 1
    done
}

# ---- Host A. Descriptor 3 is from B, and 5 is to B. ----

# a_transfer ADDRESS PATH WAY
a_transfer() {
    listen_for_file "$@"
    echo "ok $address" >&5
    read -r verdict <&3
    if [ "$verdict" = sent ]; then server_got_file "$2"; else kill "$server" 2>/dev/null || :; fi
}

# a_serve WAY ARGUMENT...: the server stays until A is stopped.
a_serve() {
    start /dev/null server.out "$1" "$verbline" "${@:2}" "${patient[@]}"
}

a_gains_address_soon() {
    { sleep 3 && ip address add "$1/24" dev lab0; } &>/dev/null &
}

host_a() {
    local request answer
    "$verbline" listen $control "${patient[@]}" <to_peer >from_peer 2>control.log &
    exec 5>to_peer 3<from_peer
    while read -ra request <&3; do
        cd "$(mktemp -dp "$work")" || exit
        answer=$(address='' && "${request[@]}" 2>&1 && echo "ok $address")
        echo "${answer//$'\n'/ | }" >&5
    done
}

# ---- Host B. Descriptor 3 is from A, and 5 is to A. ----

# ask WORD...: sets $address if A has started a server.
ask() {
    local answer
    echo "$*" >&5
    read -r answer <&3
    [[ $answer == ok* ]] || die "host A: $answer"
    address=${answer#ok }
}

# between ADDRESS PATH [A_WAY [B_WAY]]: a file each way at once.
between() {
    ask a_transfer "$1" "$2" "${3:-plainly}"
    (send_file "$2" "${4:-plainly}") || { ask failed && exit 1; }
    ask sent
}

rises() {
    between "$1" rdma
    has client.log '^  not shm: .'
    has client.log "connected via rdma .* on (rxe|siw)$2"
}

# falls_to_tcp HOST A_WAY B_WAY B_REGEX: HOST:PORT works and says why; rdma:// fails with B_REGEX.
falls_to_tcp() {
    why=$no_device between "$1:0" tcp "$2" "$3"
    has client.log "^  not rdma: .*$no_device"
    ask a_serve "$2" listen "$1:0" --echo
    exits 1 "$3" "$verbline" connect "rdma://$address"
    has client.log "$4"
}

tools() {
    ask a_serve plainly bench serve $a0:0
    exits 0 "$verbline" doctor "$address" "${patient[@]}"
    doctor_says shm 'stops at '
    doctor_says rdma 'works on '
    doctor_says tcp 'works: '
    export VERBLINE_PATHS=rdma
    exits 0 "$verbline" ping "$address" --size 20k "${patient[@]}"
    has client.out 'via rdma: seq=5'
    bench rdma messages_per_s rate --batch
}

# The kernel's look-up of the neighbour runs out several times meanwhile.
address_appears_during_the_dial() {
    ask a_serve plainly listen rdma://0.0.0.0:0 --echo
    local late=198.51.100.9 port=${address##*:}
    ask a_gains_address_soon $late
    exits 0 "$verbline" ping "rdma://$late:$port" -c 1 --timeout 60s
    has client.out 'via rdma: seq=1'
}

a_has_no_device() {
    ask remove_device 1
    falls_to_tcp $a1 plainly plainly "$no_rdma_listener"
}

b_has_no_device() {
    remove_device 0
    falls_to_tcp $a0 plainly plainly "$no_device"
}

host_b() {
    # A may still be booting. A listener drops a client that says nothing, and goes on.
    until (: <>/dev/tcp/$a0/7000) 2>/dev/null; do sleep 0.5; done
    "$verbline" connect $control "${patient[@]}" <to_peer >from_peer 2>control.log &
    exec 5>to_peer 3<from_peer

    run rdma_over_ipv4 between rdma://$a0:0 rdma
    run rdma_over_ipv6 between "rdma://$a0_ipv6:0" rdma
    run rises_over_ipv4 rises $a0:0 0
    run rises_over_ipv6 rises "$a0_ipv6:0" 0
    run rises_on_second_device rises $a1:0 1
    run tcp_over_ipv6 between "tcp://$a0_ipv6:0" tcp
    run tools tools
    run address_appears_during_the_dial address_appears_during_the_dial
    run listener_hidden falls_to_tcp $a0 without_device_files plainly "$no_rdma_listener"
    run dialler_hidden falls_to_tcp $a0 plainly without_device_files "$no_device"
    run listener_has_no_device a_has_no_device
    run dialler_has_no_device b_has_no_device
    finish
}

cd "$work" && mkfifo to_peer from_peer || exit
"host_${2:?the second argument is a or b}"
