#!/usr/bin/env bash
# rdma-core's rping against the raw API, each way round: rping.sh BUILD_DIR IP
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

host=${2:?the second argument is the address of the RDMA device}
peer=$build/tests/rping_peer
rounds=20

# rping ends with status 0 even if it is cut off, so its rounds are counted.
all_rounds_in() {
    [ "$(grep -c 'ping data: ' "$1")" = "$rounds" ] || die "rping did not make $rounds rounds"
}

# rping_dials SIZE
rping_dials() {
    start /dev/null server.out "$peer" listen "rdma+raw://$host:0" "$rounds" "$1"
    exits 0 rping -c -V -v -C "$rounds" -S "$1" -a "$host" -p "${address##*:}"
    all_rounds_in client.out
    ends 0 "$server" server.log
    has server.out "^$rounds rounds"
}

# rping_listens SIZE PORT
rping_listens() {
    rping -s -v -S "$1" -a "$host" -p "$2" >server.out 2>server.log &
    server=$!
    until rdma resource show cm_id | grep -q "state LISTEN .*:$2 "; do
        kill -0 "$server" 2>/dev/null || die "rping did not listen: $(cat server.log)"
        sleep 0.1
    done
    exits 0 "$peer" dial "rdma+raw://$host:$2" "$rounds" "$1"
    has client.out "^$rounds rounds"
    ends 0 "$server" server.log
    all_rounds_in server.out
}

run rping_dials rping_dials 64
run rping_dials_with_64k rping_dials 65535
run rping_listens rping_listens 64 7174
run rping_listens_with_64k rping_listens 65535 7175
finish
