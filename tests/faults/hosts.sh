#!/usr/bin/env bash
# The tests, which both lab hosts run: hosts.sh BUILD SHARED_FOLDER a|b SCHEME/TEST...
# A listens and B dials. A test sends an endless stream both ways, waits until it flows, makes a
# fault, and waits until it flows again. Then it compares checksums, and both ends check the paths
# that they took.
# shellcheck disable=SC2317 # tests are called by name
[ -e /run/lab/boot ] || exit 1
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

cable_cut() {
    begins
    on ab fault cut "$first"
    reaches "$kind$second"
    flows
    completes
    took "$kind$first ~$kind$second"
}

# Liveness is too long to help, so the kernel's report must do it. Run it last:
# Soft-RoCE may make no more connections on that link.
link_down() {
    liveness=10m
    begins
    on ab fault cut "$first"
    on ab fault down "$first"
    reaches "$kind$second"
    flows
    completes
    took "$kind$first ~$kind$second"
}

cut_while_idle() {
    connects
    settles_on "$kind"
    on ab fault cut "$first"
    reaches "$kind$second"
    on b logged "lost the $kind path"
    starts_sending
    flows
    completes
    took "$kind$first ~$kind$second"
}

roce_dropped() {
    on ab fault pass-roce # loads nftables, which is slow on a busy guest
    begins
    on ab fault drop-roce
    reaches tcp.
    flows
    on b eventually logged 'not rdma: '
    on ab fault pass-roce
    reaches rdma.
    flows
    completes
    took "rdma$first tcp. rdma."
}

# outage SECONDS: both ends have lost the path, and get no other for that long.
outage() {
    on ab eventually logged "lost the $kind path"
    nap "$1"
    on ab took "$kind$first"
}

# TCP is alive all the while.
roce_dropped_with_rdma_named() {
    on ab fault pass-roce
    begins
    on ab fault drop-roce
    outage 3
    on ab fault pass-roce
    on ab eventually has_moved
    flows
    completes
    took "rdma$first rdma."
}

both_cables_out() {
    liveness=5s
    begins
    on ab fault cut "$second" "$first"
    outage 10
    on ab fault plug 0 1
    on ab eventually has_moved
    reaches "$kind."
    flows
    completes
    took "$kind$first ~$kind."
}

is_prefix() {
    local sum size
    read -r sum size <"$shared/$name.$host.received"
    [ "$(numbers "$peer" | head -c "$size" | cksum)" = "$sum $size" ]
}

window_runs_out() {
    resume=3s
    begins
    on ab fault cut "$second" "$first"
    on ab ends_with 1
    on a eventually logged 'did not come back within 3 s; [1-9][0-9]* of [0-9]+ bytes were acknowledged'
    on b eventually logged 'no other path was found within 3 s; [1-9][0-9]* of [0-9]+ bytes were acknowledged'
    on ab is_prefix
    took "$kind$first"
}

# Deleting the other device as well proves that the new one is used.
device_deleted_at() {
    begins
    on "$1" fault delete "$first"
    reaches "rdma$second"
    flows
    on "$1" fault add "$first"
    on "$1" fault delete "$second"
    reaches "rdma$first"
    flows
    completes
    took "rdma$first ~rdma$second ~rdma$first"
}

device_deleted_at_listener() { device_deleted_at a; }
device_deleted_at_dialler() { device_deleted_at b; }

bound_listener_comes_back() {
    begins "${ips[0]}"
    on a fault delete 0
    if [ "$scheme" = best ]; then reaches tcp0 && flows; else outage 1; fi
    on a fault add 0
    on ab eventually has_moved
    reaches rdma0
    flows
    completes
    took 'rdma0 ~rdma0'
}

# has_dropped NUMBER: also sets $dropped, which earlier tests have counted up.
has_dropped() {
    [[ $(tc -s qdisc show dev "lab$first") =~ dropped\ ([0-9]+) ]] || fail "tc has no count"
    dropped=${BASH_REMATCH[1]}
    [ "$dropped" -ge "$1" ]
}

loss() {
    liveness=5s
    begins
    has_dropped 0
    on ab fault lose 1%
    on ab eventually has_dropped $((dropped + 5))
    flows
    completes
    took "$kind$first"
}

# As with a switch whose MTU is smaller than the hosts'.
long_packets_dropped() {
    on ab fault drop-long-roce
    connects "${ips[0]}"
    settles_on tcp
    on b eventually logged 'not rdma: [[:print:]]*MTU'
    starts_sending
    flows
    completes
    took tcp0
}

# Where RDMA-CM fails, the exchange over TCP agrees on the smaller MTU.
small_mtu_at() {
    on "$1" fault mtu 1500
    begins "${ips[0]}"
    completes
    took rdma0
}

small_mtu_at_listener() { small_mtu_at a; }
small_mtu_at_dialler() { small_mtu_at b; }

# idle_raw_ends_after FAULT...: with nothing to send, only a probe can tell.
idle_raw_ends_after() {
    liveness=5s
    connects "${ips[0]}"
    on ab eventually logged 'connected via rdma'
    on ab fault "$@"
    on ab ends_with 1
    on ab eventually logged 'not answer|stopped answering|without a close'
}

raw_peer_vanishes() { idle_raw_ends_after cut 0; }

# No probe leaves behind other work, so the device must give up.
busy_raw_peer_vanishes() {
    connects "${ips[0]}"
    on ab eventually logged 'connected via rdma'
    starts_sending
    on ab eventually has_received_some
    on ab fault cut 0
    on ab ends_with 1
    on ab eventually logged 'not answer|stopped answering|without a close'
}

has_received_some() {
    read -r _ received <"/proc/$received_sum/io" && [ "$received" -gt 500000 ]
}

# The socket of the exchange is alive all the while, and brings the news to the slower end.
raw_peer_loses_roce() {
    on ab fault pass-roce
    idle_raw_ends_after drop-roce
}

striped() {
    VERBLINE_LOG=info VERBLINE_LIVENESS=$liveness "$build/tests/faults/striped" "$@" 2> >(record) &
    end=$!
}

# whole_after REGEX HOW: after such a line, a batch has gone each way and was checked.
whole_after() {
    on b eventually logged "$1.*whole, $2"$'\n'
}

striped_ends() {
    eventually has_ended && wait "$end"
}

# The extra rail is lost and comes back, and then the main one is lost.
striped_loses_each_link() {
    liveness=3s
    on a striped own "$(address 0.0.0.0)"
    on a eventually logged 'listening on'
    on b striped use "$(address "${ips[0]}")"
    whole_after 'added a rail' striped
    read_paths
    first=${paths: -1} second=$((1 - first))
    on ab fault cut "$second"
    whole_after 'a rail was lost' 'on one rail'
    on ab fault plug "$second"
    whole_after 'on one rail.*added a rail' striped
    on ab fault cut "$first"
    whole_after "lost the rdma path.*connected to ${ips[second]}:[0-9]+ via rdma" 'on one rail'
    on b kill "$end"
    on ab striped_ends
}

redis=tcp+raw://127.0.0.1:6379

# The server is one of the names of this program, whose package starts no service.
start_redis() {
    (exec -a redis-server redis-check-rdb --bind 127.0.0.1 --save '' >>"$log") &
    eventually logged 'Ready to accept connections'
}

forwards() {
    launch /dev/null /dev/null forward "$1" "$2"
    eventually logged 'listening on'
}

start_benchmark() {
    redis-benchmark -c 8 -n 2500 -t incr --csv >>"$log" 2>errors &
    benchmark=$!
}

# counter_is COMPARISON NUMBER
counter_is() {
    local value
    value=$(redis-cli get counter:__rand_int__) && test "${value:-0}" "$@"
}

benchmark_succeeds() {
    wait "$benchmark" || fail "status $?: $(<errors)"
    [ ! -s errors ] || fail "$(<errors)"
}

# The count shows that no request was lost or doubled.
redis_across_cut() {
    on a start_redis
    on a forwards "$(address 0.0.0.0)" "$redis"
    on b forwards "$redis" "$(address "${ips[0]}")"
    on b start_benchmark
    on a eventually counter_is -gt 100
    on ab eventually logged "connected via rdma [[:print:]]* on (rxe|siw)0"
    on ab fault cut 0
    on a counter_is -lt 2500
    on b benchmark_succeeds
    on a counter_is -eq 2500
    on b logged "lost the rdma path: .*connected to ${ips[1]}"
}

run_together "${@:4}"
