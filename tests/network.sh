#!/usr/bin/env bash
# Tests addressing on unusual links, which it makes: so it runs only in a lab guest.
[ -e /run/lab/boot ] || exit 1
build=$1 status=0
provider=rxe
[ ! -e /sys/class/infiniband/siw0 ] || provider=siw

# try NAME IP DEVICE
try() {
    WANTED_DEVICE=$3 "$build/tests/conformance" "rdma,best-rdma@$2" 'addressing_finds_*' |
        sed -E "s/^(ok|FAIL|skip) /&$1\//"
    [ "${PIPESTATUS[0]}" = 0 ] || status=1
}

# A listener on every address shares TCP's port number until an iWARP device comes.
iwarp_comes_late() {
    local port='' tries server result
    rdma link delete siw0 && rdma link delete siw1 && rdma link delete siw2 &&
        rdma link add rxe1 type rxe netdev lab1 || return
    "$build/verbline" listen :7471 --echo 2>/dev/null &
    server=$!
    until rdma resource show cm_id | grep -q 'LISTEN.*:7471 '; do kill -0 $server || return; done
    rdma link add siw0 type siw netdev lab0
    for ((tries = 0; tries < 30 && ${port:-7471} == 7471; tries++)); do
        sleep 1
        port=$(rdma resource show cm_id | sed -nE '/rxe1.*LISTEN/{s/.*src-addr [^ ]*:([0-9]+) .*/\1/p;q}')
    done
    [ "$port" != 7471 ] &&
        "$build/verbline" ping "rdma://[2001:db8:1::1]:$port" -c 1 --timeout 30s 2>&1 | grep -q ' on rxe1'
    result=$?
    kill $server
    return $result
}

try second-device 203.0.113.1 ${provider}1

# With this file there, routes are resolved on a helper thread.
touch /run/ibacm.port
try ibacm 198.51.100.1 ${provider}0
rm /run/ibacm.port

ip address flush dev lab1 to 203.0.113.0/24
try ipv6-only '[2001:db8:1::1]' ${provider}1

# As in a container. RoCE serves a macvlan from its parent's device; iWARP needs one of its own.
ip link add lab2 link lab1 type macvlan mode bridge
ip address add 203.0.113.7/24 dev lab2
ip link set lab2 up
if [ $provider = siw ]; then
    rdma link add siw2 type siw netdev lab2
    try macvlan 203.0.113.7 siw2
    if iwarp_comes_late; then
        echo "ok iwarp_comes_late"
    else
        echo "FAIL iwarp_comes_late: the listener does not serve RDMA on another port"
        status=1
    fi
else
    try macvlan 203.0.113.7 rxe1
fi
exit $status
