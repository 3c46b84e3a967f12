#!/usr/bin/env bash
# Tests `verbline selftest` with no RDMA device: selftest.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

quick=(selftest --time 100ms)

no_device_here() {
    ! compgen -G '/sys/class/infiniband/*' >/dev/null || skip 'this machine has an RDMA device'
}

# holds FILTER: client.out is JSON, of which that is true.
holds() {
    command -v jq >/dev/null || skip 'jq is not installed'
    jq -e "$1" client.out >/dev/null || die "it is not true that $1: $(cat client.out)"
}

without_a_device() {
    no_device_here
    exits 0 "$verbline" "${quick[@]}"
    selftest_passed shm
    selftest_passed tcp
    has client.out "^kernel: Linux $(uname -r | tr + .) "
    has client.out '^RDMA was not tested$'
    has client.out '^selftest passed: 2 passed, 0 failed'
    has client.log '^testing tcp \(2 of 2\)$'
    has_no_address
}

json_has_every_step() {
    no_device_here
    exits 0 "$verbline" "${quick[@]}" --json
    holds '.ok and (.rdma_tested | not) and (.routes | map(.path)) == ["shm", "tcp"]'
    holds '.routes[1].steps | length == 16 and all(.result == "passed")'
    holds '.routes[0].steps | map(select(.result != "passed") | .step) == ["resume"]'
    holds '.routes[0].steps[] | select(.step == "reads") | .bytes > 0 and .direct_bytes == .bytes'
    holds '[.routes[].steps[] | .mib_per_s // .p50_us // empty] | length == 8 and all(. > 0)'
}

against_a_server() {
    no_device_here
    serve bench serve "$own_ip:0"
    local sockets
    sockets=$(descriptors "$server" 'socket:*')
    exits 0 "$verbline" "${quick[@]}" "$address"
    selftest_passed shm
    selftest_passed tcp
    has client.out '^xrc: not available: this host has no usable RDMA port'
    has client.out '^RDMA was not tested$'
    has_no_address
    # The server has seen the paths go, and keeps nothing afterwards but its table for `ps`.
    has server.log 'lost the tcp path'
    await_sockets "$server" "$sockets"
    until [ "$(descriptors "$server" '/memfd:verbline (deleted)')" = 0 ]; do sleep 0.02; done
    kill -TERM "$server"
    ends 0 "$server" server.log
}

scheme_names_the_only_route() {
    serve bench serve "tcp://$own_ip:0"
    exits 0 "$verbline" "${quick[@]}" "$address" --json
    holds '.ok and .remote and (.routes | map(.path)) == ["tcp"]'
    no_device_here
    exits 1 "$verbline" "${quick[@]}" "rdma://${address#tcp://}"
    has client.out "^rdma-cm: failed: .*$no_device"
    has_no_address
}

server_forbids_tcp() {
    start /dev/null server.out only_shm "$verbline" bench serve "$own_ip:0"
    exits 0 "$verbline" "${quick[@]}" "$address"
    selftest_passed shm
    has client.out '^tcp: not available: the listener forbids tcp'
}

resuming_off_is_no_failure() {
    serve bench serve "tcp://$own_ip:0" --resume 0
    exits 0 "$verbline" "${quick[@]}" "$address"
    has client.out '^  resume: not available: .*resuming off'
}

with_keys() {
    "$verbline" keygen key 2>/dev/null && "$verbline" keygen other 2>/dev/null || exit
    serve bench serve "tcp://$own_ip:0" --key-file key
    exits 0 "$verbline" "${quick[@]}" "$address" --key-file <(cat key)
    has client.out 'keyed: encrypted$'
    selftest_passed tcp
    exits 1 "$verbline" "${quick[@]}" "$address" --key-file other
    has client.out '^tcp: failed: .*different key'
    has_no_address
    exits 1 "$verbline" "${quick[@]}" "$address"
    has client.out '^tcp: failed: .*key'
    exits 0 only_shm "$verbline" "${quick[@]}" --key-file key --encrypt
    has client.out '^  read bandwidth: .* copied$'
}

# It accepts with no data and echoes, just as the `bench serve` of 0.1.0 does.
server_without_the_test() {
    serve listen "$own_ip:0" --echo
    exits 1 "$verbline" "${quick[@]}" "$address"
    has client.out '^tcp: failed: the peer is not .verbline bench serve., or is too old'
}

errors_have_no_address() {
    local port host
    serve bench serve localhost:0
    port=${address##*:}
    kill -STOP "$server"
    for host in localhost "${address%:*}"; do
        exits 1 "$verbline" selftest "$host:$port" --timeout 300ms
        has client.out '^tcp: failed: .*<address>'
        has_no_address
        exits 1 "$verbline" selftest "tcp://$host:$port" --timeout 300ms --json
        holds '(.ok | not) and (.routes[0].reason | contains("<address>"))'
        has_no_address
    done
}

every_form_of_address_is_taken_out() {
    local before after
    while IFS='|' read -r before after; do
        same <("$build/tests/cli/redact" node7.example.org db 10.1.2.3 <<<"$before") - \
            <<<"${after:-$before}"
    done <<'END'
the peer at 10.0.0.5:7471 hung up|the peer at <address> hung up
no route to 192.168.1.20.|no route to <address>.
it was cut short at 198.51.1|it was cut short at <address>
[2001:db8::1]:7471 does not answer|[<address>]:7471 does not answer
to [fe80::5054:ff:fe12:3456%enx525400123456]:1|to [<address>]:1
::1 and ::ffff:10.0.0.1: refused|<address> and <address>: refused
network fd00::/8|network <address>/8
MAC 52:54:00:12:34:56, GUID 0002:c903:00a1:b2c3|MAC <address>, GUID <address>
GUID 0x0002c90300a1b2c3|GUID 0x<address>
on rocex525400123456 port 1|on rocex<address> port 1
record 0000:00000011:00abcdef:00000000:fe800000000000000002c90300a1b2c3|record <address>
cannot look up NODE7.example.org: no such name|cannot look up <address>: no such name
node7:7471, node7.ib and db|<address>:7471, <address> and <address>
node70 has 10 of 1.5 MiB on mlx5_0 in dbus: added: face
without libibverbs.so.1, byte 12 is 0x5e after 20.0 s
END
}

own_listener_takes_no_stranger() {
    VERBLINE_PATHS=tcp "$verbline" selftest --time 60m -v >server.out 2>server.log &
    server=$!
    await server.log 'listening on tcp://127.0.0.1:' "$server"
    exits 1 "$verbline" ping "$(grep -om1 'tcp://127.0.0.1:[0-9]*' server.log)" "${patient[@]}"
    has client.log 'key'
}

# under_way ARGUMENT...: starts a long test against a server, and sets "$client".
under_way() {
    serve bench serve "tcp://$own_ip:0"
    "$verbline" selftest "$address" --time 60m "$@" >client.out 2>client.log &
    client=$!
    await server.log 'lost the tcp path' "$client"
}

interrupt_ends_it_with_a_report() {
    under_way
    kill -INT "$client"
    ends 1 "$client" client.log
    has client.out '^  passed: empty, inline'
    has client.out '^  not run: .*latency'
    has client.out '^selftest was interrupted'
}

stopped_server_is_timed_out() {
    under_way --timeout 5s
    kill -STOP "$server"
    ends 1 "$client" client.log
    has client.out ': failed: timed out after 5.0 s, waiting for '
    has client.out '^selftest FAILED'
}

killed_server_fails_it() {
    under_way
    kill -KILL "$server"
    ends 1 "$client" client.log
    has client.out '^tcp: failed'
    has_no_address
}

server_outlives_a_killed_test() {
    under_way
    kill -KILL "$client"
    exits 0 "$verbline" "${quick[@]}" "$address"
}

bad_input() {
    local words
    for words in 'a:1 b:2' 127.0.0.1 pigeon://127.0.0.1:1 tcp+raw://127.0.0.1:1 '--time 0' \
        '--size 1' --encrypt; do
        # shellcheck disable=SC2086 # one word or two
        exits 2 "$verbline" selftest $words
        same client.out /dev/null
    done
    exits 1 "$verbline" selftest --key-file missing
    has client.log 'cannot read the key file missing'
    exits 1 env VERBLINE_LIVENESS=soon "$verbline" selftest
    has client.out 'failed: .*VERBLINE_LIVENESS'
    no_device_here
    exits 1 env VERBLINE_PATHS=rdma "$verbline" selftest
    has client.out '^selftest FAILED: 0 passed'
}

for test in without_a_device json_has_every_step against_a_server scheme_names_the_only_route \
    server_forbids_tcp resuming_off_is_no_failure with_keys server_without_the_test \
    errors_have_no_address every_form_of_address_is_taken_out own_listener_takes_no_stranger \
    interrupt_ends_it_with_a_report stopped_server_is_timed_out killed_server_fails_it \
    server_outlives_a_killed_test bad_input; do
    run $test $test
done
finish
