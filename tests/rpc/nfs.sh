#!/usr/bin/env bash
# Linux's NFS server and client against ours, over RDMA: nfs.sh BUILD_DIR NFS_PROGRAMS
#
# Our client sends NULL, GETATTR, LOOKUP and READDIRPLUS to a `secure` export. It writes and reads
# 1 MiB with and without marks, in one segment and in 16, and places NFSv4's WRITE and READ
# directly. Linux's client writes, lists and reads back files of up to 20 MB, with several calls in
# flight. Both try every size around the inline limit.
#
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] || exit 1
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

programs=${2:?the second argument is the folder that fetch-nfs printed}
host=198.51.100.1 export=$TMPDIR/export nfs_user=$build/tests/rpc/nfs_user
PATH=$PATH:$programs/sbin:$programs/usr/sbin

# The server's state goes to the guest's memory.
start_nfsd() (
    set -e
    export LD_LIBRARY_PATH=$programs/usr/lib/x86_64-linux-gnu
    mkdir -p "$export" /run/rpcbind
    mount -t tmpfs none "$export"
    mount -t tmpfs none /var/lib
    mkdir /var/lib/nfs
    touch /var/lib/nfs/{etab,rmtab}
    mount -t nfsd none /proc/fs/nfsd
    # rpcbind insists on its own user, and only the installed package would make that.
    { cat /etc/passwd && echo '_rpc:x:65533:65534::/:/bin/false'; } >"$work/passwd"
    mount --bind "$work/passwd" /etc/passwd
    rpcbind
    exportfs -i -o rw,fsid=0,secure,no_root_squash,no_subtree_check "$host:$export"
    rpc.mountd -p 20048
    echo 1048576 >/proc/fs/nfsd/max_block_size # the default follows the size of memory
    rpc.nfsd --grace-time 10 --lease-time 10 2        # the least that it takes
    until grep -q Y /proc/fs/nfsd/v4_end_grace; do sleep 1; done
    echo 'rdma 20049' >/proc/fs/nfsd/portlist
)

pings_nfsd() {
    exits 0 "$verbline" rpc ping "rdma://$host:20049" nfs 3
    has client.out '^program 100003 version 3 ready and waiting via rdma: time='
    exits 0 "$verbline" rpc ping "tcp://$host:2049" nfs 3
    has client.out ' via tcp: time='
    exits 1 "$verbline" rpc ping "rdma://$host:20049" nfs 9
    has client.log 'only versions 3 to '
}

mount_ours() {
    local ports
    mapfile -t ports < <(sed -n 's/^listening on .*://p' server.log)
    mount -i -t nfs "$host:/" mnt -o "addr=$host,vers=3,nolock,noacl,soft,timeo=600,proto=rdma" \
        -o "port=${ports[0]},mountproto=tcp,mountport=${ports[1]}${1:+,$1}" || die "cannot mount"
    grep -q "$PWD/mnt .*proto=rdma" /proc/mounts || die "the mount is not over RDMA"
}

# A new mount has nothing cached.
remount() {
    umount -i mnt || die "cannot unmount"
    mount_ours "$@"
}

start_ours() {
    start /dev/null server.out "$build/examples/rpc/nfs_server" "rdma://$host:0" "tcp://$host:0"
    await server.log '^listening on tcp' "$server"
    mkdir mnt
    mount_ours
}

# Linux reconnects without a word, which would hide a broken connection.
stop_ours() {
    local connects
    connects=$(awk '$1 == "xprt:" && $2 == "rdma" { count = $5 } END { print count }' /proc/self/mountstats)
    umount -i mnt || die "cannot unmount"
    kill -TERM "$server"
    ends 0 "$server" server.log
    [ "$connects" = 1 ] || die "the client connected $connects times"
    has server.out '^rdma://.* errors 0$'
    ! grep nfs_server: server.log || exit 1
}

# linux_mounts_ours EMPTY_FILES SIZE...
linux_mounts_ours() {
    start_ours
    exits 0 "$nfs_user" write mnt "$@"
    remount
    exits 0 "$nfs_user" read mnt "$@"
    remount nordirplus
    exits 0 "$nfs_user" remove mnt "$@"
    stop_ours
    local some='[1-9][0-9]*'
    has server.out "^rdma://.* at once ([2-9]|[1-9][0-9]+), read chunks $some, write chunks $some"
    has server.out "^rdma://.* long replies $some"
}

linux_sweeps_the_inline_limit() {
    start_ours
    exits 0 "$nfs_user" sweep mnt $((4096 - 700)) $((4096 + 64))
    stop_ours
    # Some of the 765 went inline, and more than 64 did not.
    has server.out '^rdma://.* read chunks [1-6][0-9]{2}, write chunks [1-6][0-9]{2},'
}

modprobe -a nfsd rpcrdma nfsv3 || die "FAIL setup: the kernel has no NFS over RDMA"
start_nfsd >"$work/nfsd.log" 2>&1
started=$?
[ $started = 0 ] || die "FAIL setup: $(tr '\n' ' ' <"$work/nfsd.log")"
run pings_nfsd pings_nfsd
"$build/tests/rpc/nfs_client" "rdma://$host:20049" "tcp://$host:20048" "$export" ||
    failures=$((failures + 1))

sizes=(0 1 2 3 4 5 1023 1025 3900 4095 4096 4097 65537 1048575 1048576 1048577)
run linux_mounts_ours linux_mounts_ours 300 "${sizes[@]}" 5000002 20000001
run linux_sweeps_the_inline_limit linux_sweeps_the_inline_limit
finish
