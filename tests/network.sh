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

try second-device 203.0.113.1 ${provider}1

ip address flush dev lab1 to 203.0.113.0/24
try ipv6-only '[2001:db8:1::1]' ${provider}1

# As in a container. RoCE serves a macvlan from its parent's device; iWARP needs one of its own.
ip link add lab2 link lab1 type macvlan mode bridge
ip address add 203.0.113.7/24 dev lab2
ip link set lab2 up
if [ $provider = siw ]; then
    rdma link add siw2 type siw netdev lab2
    try macvlan 203.0.113.7 siw2
else
    try macvlan 203.0.113.7 rxe1
fi
exit $status
