#!/usr/bin/env bash
# Debian's Ceph monitor and client against rdma-oob+raw://: ceph.sh BUILD_DIR CEPH_FOLDER
# It starts a daemon and diverts connections, so it runs only in a lab guest.
#
# The peer is Ceph 16 with ms_type = async+rdma, on Soft-RoCE. The tests exchange banners and the
# first frame with ceph-mon and with the ceph client, and run `ceph -s` through `verbline forward`.
# With RDMA, the monitor advertises no address but the one that it binds, so its clients reach a
# forwarder only through address translation.
#
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] || exit 1
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

root=${2:?the second argument is the folder that fetch-ceph printed}
libraries=$root/usr/lib/x86_64-linux-gnu
peer=$build/tests/ceph_peer
fsid=76657262-6c69-6e65-0000-000000000001
patience=300
monitor=198.51.100.1:3300 forwarder=198.51.100.1:3301
gid=$(grep -l ':ffff:c633:6401$' /sys/class/infiniband/rxe0/ports/1/gids/[0-7])

cat >"$work/ceph.conf" <<END
[global]
fsid = $fsid
mon_host = [v2:$monitor]
auth_client_required = none
auth_cluster_required = none
auth_service_required = none
run_dir = $work
log_file = $work/\$name.log
ms_type = async+rdma
ms_async_rdma_device_name = rxe0
ms_async_rdma_gid_idx = ${gid##*/}
# The defaults pin more than the guest has.
ms_async_rdma_receive_buffers = 256
ms_async_rdma_receive_queue_len = 64
ms_async_rdma_send_buffers = 64
[mon]
mon_data = $work/monitor
mon_cluster_log_to_file = false
osd_erasure_code_plugins = ""
END

with_ceph() {
    exec env PATH="$root/usr/bin:$PATH" CEPH_CONF="$work/ceph.conf" \
        LD_LIBRARY_PATH="$libraries:$libraries/ceph" \
        PYTHONPATH="$root/usr/lib/python3/dist-packages" "$@"
}

start_monitor() {
    exits 0 with_ceph monmaptool --create --fsid "$fsid" --addv a "[v2:$monitor]" map
    exits 0 with_ceph ceph-mon -i a --mkfs --monmap map
    with_ceph ceph-mon -i a -f >monitor.log 2>&1 &
    await "$work/mon.a.log" 'is new leader' $!
}

we_dial_the_monitor() {
    exits 0 "$peer" dial "rdma-oob+raw://$monitor"
    has client.out '^banner ceph v2$'
    has client.out '^hello from a monitor$'
}

# The monitor refuses a client that dialled any address but its own. So the client's TCP
# connections, known by its group, are diverted behind its back.
status_through_forward() {
    exits 0 nft "add table ip ceph;
        add chain ip ceph divert { type nat hook output priority 0; };
        add rule ip ceph divert meta skgid 3301 tcp dport 3300 dnat to $forwarder"
    serve forward -v "rdma-oob+raw://$forwarder" "rdma-oob+raw://$monitor"
    exits 0 with_ceph setpriv --regid 3301 --clear-groups ceph -s
    has server.log "connected to $monitor via rdma"
    has client.out "id: +$fsid"
    has client.out 'mon: 1 daemons, quorum a'
    kill -TERM "$server"
    ends 0 "$server" server.log
}

# Both in one test, because the monitor is slow to start.
with_a_monitor() {
    start_monitor
    we_dial_the_monitor
    status_through_forward
}

client_dials_us() {
    start /dev/null server.out "$peer" listen "rdma-oob+raw://$monitor"
    with_ceph ceph -s >client.log 2>&1 &
    ends 0 "$server" server.log
    has server.out '^banner ceph v2$'
    has server.out '^hello from a client$'
}

run client_dials_us client_dials_us
run monitor_answers_us_and_the_client_through_forward with_a_monitor
finish
