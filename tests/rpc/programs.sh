#!/usr/bin/env bash
# The rpcgen example and `verbline rpc ping`: programs.sh BUILD_DIR [RDMA_IP [short]]
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

examples=$build/examples/rpc rdma_ip=${2:-} form=${3:-long}

# Headers take under 160 bytes, so these cover 64 bytes each side of the inline limit, both ways.
mapfile -t sizes < <(seq 0 5 && seq $((4096 - 160 - 64)) $((4096 + 64)))
sizes+=(65535 65536 4194304)
[ "$form" = short ] || sizes+=(1048577 4194303)

# notes SERVER LISTEN_ADDRESS CLIENT [WAY]
notes() {
    start /dev/null server.out "${4:-plainly}" "$examples/$1" "$2"
    exits 0 "${4:-plainly}" "$examples/$3" "$address" "${sizes[@]}"
}

over_libtirpc() {
    notes notes_server_tirpc 127.0.0.1 notes_client_tirpc
    [ "$(grep -c ' by 1234, checksum .*: same$' client.out)" = ${#sizes[@]} ] || die "notes are missing"
    cp client.out "$work/wanted"
}

# as_over_libtirpc PATH ARGUMENT...
as_over_libtirpc() {
    notes "${@:2}"
    [ "$1" = libtirpc ] || has client.log "^connected via $1\$"
    same "$work/wanted" client.out
}

only_tcp() {
    VERBLINE_PATHS=tcp exec "$@"
}

only_rdma() {
    VERBLINE_PATHS=rdma exec "$@"
}

# pings LISTEN_ADDRESS PATH
pings() {
    start /dev/null server.out "$examples/nfs_server" "$1"
    exits 0 "$verbline" rpc ping "$address" nfs 3
    has client.out "^program 100003 version 3 ready and waiting via $2: time=[0-9.]+ us$"
    exits 0 "$verbline" rpc ping "$address" 0x186a5 3 -c 3 -i 1ms --json
    has client.out "\"path\": \"$2\", \"program\": 100005, \"version\": 3, \"round_trips\": 3,"
    has_figures min_rtt_us mean_rtt_us max_rtt_us
    exits 1 "$verbline" rpc ping "$address" NFS 4
    has client.log 'program 100003 version 4 is not available: .*only versions 3 to 3'
    exits 1 "$verbline" rpc ping "$address" status 1
    has client.log 'program 100024 version 1 is not available: .*unavailable'
    kill -TERM "$server"
    ends 0 "$server" server.log
    exits 1 "$verbline" rpc ping "$address" nfs 3
    has client.log 'listening|refused'
}

ping_takes_a_key() {
    exits 0 "$verbline" keygen key
    start /dev/null server.out "$examples/notes_server" 127.0.0.1:0
    exits 1 "$verbline" rpc ping "$address" 0x20007471 1 --key-file key
    has client.log key
    exits 2 "$verbline" rpc ping "tcp://$address" 0x20007471 1 --key-file key
    has client.log 'no keys'
}

ping_gives_up_on_silence() {
    start /dev/null server.out "$examples/notes_server_tirpc" 127.0.0.1
    exits 0 "$verbline" rpc ping "$address" 0x20007471 1
    kill -STOP "$server"
    times_out 'no reply came in time' "$verbline" rpc ping "$address" 0x20007471 1
    exits 2 "$verbline" rpc ping "$address" nonsense 3
    has client.log "unknown program 'nonsense'"
    exits 2 "$verbline" rpc ping "$address" 4294967296 3
    exits 2 "$verbline" rpc ping "$address" nfs three
    exits 2 "$verbline" rpc ping "$address" nfs
    exits 2 "$verbline" rpc ping nowhere nfs 3
    has client.log 'no port'
}

exports_only_its_header() {
    diff <(nm -D --defined-only "$build/src/rpc/libverbline-rpc.so" | awk -F '[ @]' '$2 != "A" { print $3 }' | sort) \
        <(grep -oP '^\w[^(]*\K\bvbl_\w+(?=\()' "$top/include/verbline/rpc.h" |
            grep -v vbl_rpc_handler | sort) || exit 1
}

top=$(realpath "$(dirname "$0")/../..")
ours=(notes_server "" notes_client)
over() {
    ours[1]=$3
    run "notes_over_$1" as_over_libtirpc "$2" "${ours[@]}" "${@:4}"
}

run notes_over_libtirpc over_libtirpc
if [ -n "$rdma_ip" ]; then
    over rdma rdma "rdma://$rdma_ip:0"
    over native_rdma rdma "$rdma_ip:0" only_rdma
    [ "$form" = short ] || [ -d /sys/module/siw ] || over oob rdma "rdma-oob://$rdma_ip:0"
    [ "$form" = short ] || run ping_on_rdma pings "rdma://$rdma_ip:0" rdma
    finish
fi
over tcp tcp tcp://127.0.0.1:0
over shm shm "shm://verbline-notes-$$"
over best shm 127.0.0.1:0 only_shm
over native_tcp tcp 127.0.0.1:0 only_tcp
run notes_from_libtirpcs_client as_over_libtirpc libtirpc notes_server tcp://127.0.0.1:0 notes_client_tirpc
run notes_to_libtirpcs_server as_over_libtirpc tcp notes_server_tirpc 127.0.0.1 notes_client
run ping_on_tcp pings "tcp://$own_ip:0" tcp
run ping_on_shm pings "shm://verbline-nfs-$$" shm
run ping_takes_a_key ping_takes_a_key
run ping_gives_up_on_silence ping_gives_up_on_silence
run exports_only_its_header exports_only_its_header
finish
