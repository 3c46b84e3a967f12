#!/usr/bin/env bash
# Tests verbline run itself, and its relay between two network namespaces: command.sh BUILD
# shellcheck disable=SC2317,SC2016 # tests are called through `run`, and inner shells expand
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
talk=(/usr/bin/python3 "$here/talk.py")

is_the_program() {
    under -- sh -c 'echo $$; exit 7' >pid &
    ends 7 $! pid
    has pid "^$!$"
    exits 143 under sh -c 'kill $$' 2>/dev/null
    exits 0 under printf '%s\n' -v --report --
    same client.out <(printf '%s\n' -v --report --)
    [ ! -s client.log ] || die "it says: $(cat client.log)"
}

passes_the_process_on_as_it_was() {
    local show='grep ^Sig[BI] /proc/self/status; ls /proc/self/fd; env | grep -v "^\(_\|LD_PRELOAD\)="'
    exits 0 env sh -c "$show" <&-
    mv client.out plain
    exits 0 "$verbline" run sh -c "$show" <&-
    same plain client.out
}

keeps_other_preloads_and_nests() {
    local other=$build/tests/cli/libfailing_close.so
    exits 0 "$verbline" run env LD_PRELOAD="$other" "$verbline" run "$verbline" run \
        sh -c 'test "$LD_PRELOAD" = "$0"' "$other:$work/libverbline-run.so"
}

says_what_is_wrong() {
    exits 2 "$verbline" run
    has client.log 'needs a program'
    exits 127 "$verbline" run no-such-program
    has client.log 'cannot run no-such-program: No such file'
    exits 126 "$verbline" run /etc/passwd
    exits 2 "$verbline" run --promote soon true
    exits 1 "$verbline" run --report nowhere/report true
    has client.log 'cannot write the report to nowhere/report'
    exits 2 "$verbline" run --networks 10.0.0.0/8 true
    has client.log 'needs --key-file'
    exits 0 "$verbline" keygen key
    exits 2 "$verbline" run --key-file key true
    has client.log 'needs --networks'
    exits 1 "$verbline" run --networks 10.0.0.0/99 --key-file key true
    has client.log '10.0.0.0/99'
    exits 1 "$verbline" run --networks 10.0.0.0/8 --key-file /etc/passwd true
    has client.log 'key'
    VERBLINE_RUN_PROMOTE=soon exits 0 "$verbline" run true
    has client.log 'VERBLINE_RUN_PROMOTE is ignored'
}

warns_of_programs_out_of_reach() {
    echo 'int main(void) { return 3; }' >main.c
    cc -static -o static main.c || exit 1
    exits 3 "$verbline" run ./static
    has client.log 'static is statically linked, so its connections stay on TCP'
    printf '#! %s\n' "$PWD/static" >script
    chmod +x script
    PATH=$PWD exits 3 "$verbline" run script
    has client.log 'script is statically linked'
    printf '%s\n' '__asm__(".section .note.go.buildid, \"a\", %note; .balign 4; .long 4, 4, 4; .ascii \"Go\\0\\0abcd\"");' >>main.c
    cc -o go main.c || exit 1
    exits 3 "$verbline" run ./go
    has client.log 'go is a Go program'
    [ "$UID" = 0 ] || return 0
    install -o 1 -m 4755 /bin/true privileged
    exits 0 "$verbline" run ./privileged
    has client.log 'privileged is set-uid'
}

# serve_under PORT OPTION...
serve_under() {
    under "${@:2}" -- "${talk[@]}" serve "$1" 2>server.log &
    server=$!
    await_port "$1"
}

reports_each_process() {
    serve_under 7010 -v
    exits 0 under -v -- "${talk[@]}" 127.0.0.1 7010 1000 2
    has client.log '^verbline run\[[0-9]+\]: 127.0.0.1:[0-9]+ to 127.0.0.1:7010 is on shared memory$'
    has client.log 'is on TCP: it was too short'
    reported '.[0] | .connections == 2 and .promoted == 1 and .why_not == {short: 1} and
        .bytes_fast + .bytes_tcp == 2 * 1002 * 1000 and .bytes_fast > 9 * .bytes_tcp'
    exits 0 "${talk[@]}" 127.0.0.1 7010 1000
    kill -INT "$server"
    ends 0 "$server" server.log
    reported ".[1] | .pid == $server and .connections == 3 and .why_not == {short: 1, no_peer: 1}"
}

works_by_variables_alone() {
    serve_under 7011
    LD_PRELOAD=$work/libverbline-run.so VERBLINE_RUN_REPORT=$PWD/report \
        exits 0 "${talk[@]}" 127.0.0.1 7011 1000
    reported '.[0].promoted == 1'
}

# A second host, 192.0.2.2, on which `far` runs a command.
two_hosts() {
    [ "$UID" = 0 ] || skip "it takes root"
    unshare --net sleep 600 &
    far=(nsenter --net="/proc/$!/ns/net")
    while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
    ip link delete near 2>/dev/null
    ip link add near type veth peer far netns $! &&
        printf 'address add 192.0.2.1/24 dev near\nlink set near up\n' | ip -batch - &&
        printf 'address add 192.0.2.2/24 dev far\nlink set far up\n' | "${far[@]}" ip -batch - || exit 1
    exits 0 "$verbline" keygen key
}

# talk_from_far ROUNDS OPTION...
talk_from_far() {
    install -m 666 /dev/null report
    exits 0 "${far[@]}" "$verbline" run --report report "${@:2}" -- "${talk[@]}" 192.0.2.1 7012 "$1"
}

relay_of() {
    ss -Hltnp "sport = $1" | sed -n 's/.*pid=\([0-9]*\).*/\1/p' | head -n 1
}

other_hosts_need_networks_and_the_key() {
    two_hosts
    local both=(--promote now --networks 192.0.2.0/24 --key-file key --port 7471) relay
    serve_under 7012 "${both[@]}"
    talk_from_far 200 "${both[@]}"
    reported '.[0].promoted == 1'
    left_tcp 90
    talk_from_far 200 --promote now
    reported '.[0] | .bytes_fast == 0 and .why_not == {other_host: 1}'
    talk_from_far 200 --promote now --networks 10.0.0.0/8 --key-file key --port 7471
    reported '.[0] | .bytes_fast == 0 and .why_not == {other_host: 1}'

    exits 0 "$verbline" keygen other
    until [ -z "$("${far[@]}" ss -Hltn 'sport = 7471')" ]; do sleep 0.1; done
    talk_from_far 200 --promote now --networks 192.0.2.0/24 --key-file other --port 7471
    reported '.[0] | .bytes_fast == 0 and .why_not == {no_peer: 1}'

    relay=$(relay_of 7471)
    kill -INT "$server"
    ends 0 "$server" server.log
    [ -n "$relay" ] || die 'no relay listens'
    until [ -z "$(relay_of 7471)" ]; do sleep 0.1; done
}

without_rdma_it_stays_on_tcp() {
    two_hosts
    local both=(--networks 192.0.2.0/24 --key-file key --port 7472)
    serve_under 7012 "${both[@]}"
    talk_from_far 2s "${both[@]}"
    reported '.[0] | .bytes_fast == 0 and .why_not == {no_rdma: 1}'
}

a_relay_that_dies_resets_its_connections() {
    two_hosts
    local both=(-v --promote now --networks 192.0.2.0/24 --key-file key --port 7473) client
    serve_under 7012 "${both[@]}"
    "${far[@]}" "$verbline" run "${both[@]}" -- "${talk[@]}" 192.0.2.1 7012 100s 2>client.log &
    client=$!
    await client.log 'goes through the relay' "$client"
    await server.log 'goes through the relay' "$server"
    sleep 0.2
    kill -KILL "$(relay_of 7473)"
    ends 1 "$client" client.log
    has client.log 'ConnectionResetError|BrokenPipeError'
}

for name in is_the_program passes_the_process_on_as_it_was keeps_other_preloads_and_nests \
    says_what_is_wrong warns_of_programs_out_of_reach reports_each_process works_by_variables_alone \
    other_hosts_need_networks_and_the_key without_rdma_it_stays_on_tcp \
    a_relay_that_dies_resets_its_connections; do
    run $name $name
done
finish
