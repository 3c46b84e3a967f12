#!/usr/bin/env bash
# The Linux kernel as the client, in a lab guest.
#
#   mount.sh BUILD quick                   the usual suite, with small sizes
#   mount.sh BUILD more                    slower checks of caching, fsync and limits
#   mount.sh BUILD full TRANSPORT MSIZE    every check at full size
#   mount.sh BUILD serve, then pair        the two hosts of a pair
# shellcheck disable=SC2317 # run calls the tests
[ -e /run/lab/boot ] || exit 1
top=$PWD
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

ip=198.51.100.1 probe=$build/tests/ninep/mounted
tree=(examples/ninep include src/path/shm src/path/tcp) steps=400 megabytes=20 patience=${PATIENCE:-300}
modprobe -a 9pnet_fd 9pnet_rdma
export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.org GIT_CONFIG_NOSYSTEM=1
export GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.org

# Mounts outlive a test that fails, so they are kept out of the folder that is removed after it.
mounts=$(mktemp -d) exported=$(mktemp -d)
chmod 777 "$mounts" "$exported"

# export_directory DIRECTORY OPTION...: sets $server and ${port[TRANSPORT]}.
export_directory() {
    serve 9p serve "$@" --listen rdma://0.0.0.0:0 --listen tcp://0.0.0.0:0
    # The last line. A HOST:PORT listener before it has one too, for a forwarder on 127.0.0.1.
    await server.log '^listening on tcp://' "$server"
    await server.log "trans=tcp,port=$(sed -n 's/^listening on tcp:.*://p' server.log)" "$server"
    port=([rdma]=$(sed -n 's/.*mount -t 9p -o trans=rdma,port=\([0-9]*\).*/\1/p' server.log)
        [tcp]=$(sed -n 's/.*mount -t 9p -o trans=tcp,port=\([0-9]*\).*/\1/p' server.log))
}
declare -A port

# attach TRANSPORT MSIZE [OPTIONS]: sets $m, and checks that the mount is what was asked for.
attach() {
    local options=trans=$1,port=${port[$1]}${3:+,$3} size=''
    [ "$2" = default ] || size=msize=$2,
    m=$(mktemp -d -p "$mounts")
    timeout -s KILL 60 mount -i -t 9p -o "$size$options" "$ip" "$m" || die "cannot mount $size$options"
    has /proc/mounts "^$ip $m 9p .*access=[a-z]*,${size}trans=$1"
}

# on TRANSPORT MSIZE CHECK: runs it in a new directory $d of a new mount, which is $e on the server.
on() {
    kill -CONT "$server" # a check that was cut short may have stopped it
    attach "$1" "$2"
    transport=$1 msize=$2 name=$3-$1-$2-$BASHPID
    d=$m/$name e=$exported/$name
    mkdir "$d" || exit 1
    "$3" || exit 1
    umount "$m"
}

# ---- Checks of one mount ----

large_file() {
    head -c $((megabytes * 1000000 + 1)) /dev/urandom >file
    dd if=file of="$d/file" bs=1M status=none || exit 1
    same file "$e/file"
    dd if="$d/file" of=back bs=1M status=none || exit 1
    same file back
}

source_tree() {
    tar -C "$top" -cf tree.tar "${tree[@]}" && mkdir local && tar -C local -xf tree.tar &&
        tar -C "$d" -xf tree.tar && diff -r local "$d" && diff -r local "$e"
}

git_repository() {
    cp -r "$top/${tree[0]}" "$d" && git -C "$d" init -q --template= && git -C "$d" add . &&
        git -C "$d" commit -qm first && git -C "$d" fsck --strict || exit 1
    [ -z "$(git -C "$d" status --porcelain)" ] || die "git sees changes"
    same <(git -C "$d" ls-files | wc -l) <(find "$top/${tree[0]}" -type f | wc -l)
}

many_entries() {
    "$probe" fill "$e" 10000 || exit 1
    ls -U "$d" >listed
    [ "$(wc -l <listed)" = 10000 ] || die "$(wc -l <listed) entries"
    ls -U "$e" >wanted
    same listed wanted
}

locks() {
    local first=$m
    attach "$transport" "$msize"
    "$probe" locks "$d/file" "$m/$name/file" && umount "$m" && m=$first
}

# The server is stopped, so the reader's request is in flight when it is killed.
interrupted_reader() {
    local reader
    echo intact >"$e/small" && truncate -s 100G "$e/endless"
    dd if="$d/endless" of=/dev/null bs=64k 2>dd.log &
    reader=$!
    until [ "$(sed -n 's/^wchar: //p' /proc/"$reader"/io)" -gt 0 ]; do sleep 0.1; done
    kill -STOP "$server"
    until grep -q p9_client_rpc /proc/"$reader"/stack; do sleep 0.1; done
    kill -KILL "$reader"
    sleep 0.3
    kill -CONT "$server"
    ends 137 "$reader" dd.log 2>/dev/null
    has "$d/small" '^intact$'
    echo again >"$d/new" && has "$e/new" '^again$'
}

replaced_name() {
    local held
    head -c 300000 /dev/urandom >old && cp old "$e/file" && exec {held}<"$d/file" || exit 1
    echo new >"$e/next" && mv "$e/next" "$e/file"
    [ "$(stat -c %s "$d/file")" = 4 ] || die "the name has the old file's size"
    echo more >>"$d/file"
    same "$d/file" <(printf '%s\n' new more)
    mv "$e/file" "$e/rotated" && echo fresh >>"$d/file" || exit 1
    same "$e/file" <(echo fresh)
    same "$e/rotated" <(printf '%s\n' new more)
    cat <&"$held" >seen && exec {held}<&-
    same seen old
}

random_operations() {
    mkdir local
    "$probe" random "$d" local "${SEED:-1}" "$steps" || exit 1
    same <(describe local) <(describe "$e")
}

describe() {
    cd "$1" && find . -printf '%p %y %m %U %n %l\n' -type f -exec cksum {} + | sort
}

# ---- Checks with a server of their own ----

# A read that waits for ever, unless the server acts on the flush.
flush_of_a_waiting_read() {
    local reader
    start /dev/null server.out "$build/examples/ninep/synthetic" "$1://$ip:0"
    port[$1]=${address##*:}
    attach "$1" default
    for _ in 1 2 3; do
        cat "$m/bell" &
        reader=$!
        until grep -q p9_client_read /proc/"$reader"/stack; do sleep 0.1; done
        kill -KILL "$reader"
        ends 137 "$reader" server.log 2>/dev/null
    done
    cat "$m/bell" >heard &
    reader=$!
    has "$m/hello" '^hello from verbline$'
    echo ring >bell
    until [ -s heard ]; do exits 0 "$verbline" 9p put "$address" bell; done
    ends 0 "$reader" heard
    has heard '^ring$'
    umount "$m"
}

many_at_once() {
    local readers=() reader
    head -c 300k /dev/urandom >"$e/file"
    for _ in {1..40}; do
        cmp "$e/file" "$d/file" &
        readers+=($!)
    done
    for reader in "${readers[@]}"; do wait "$reader" || die "a reader failed"; done
}

cached_appends() {
    local first=$m
    attach "$transport" default cache=loose
    for word in one two three; do echo "$word" >>"$m/$name/log" && sync "$m/$name/log" || exit 1; done
    umount "$m" && m=$first
    same "$e/log" <(printf '%s\n' one two three)
}

# Linux writes the page back through the fid that it opened with O_APPEND.
mapped_append() {
    local first=$m
    echo text >"$e/file"
    attach "$transport" default cache=mmap
    "$probe" map "$m/$name/file" && umount "$m" && m=$first || exit 1
    same "$e/file" <(echo Xext)
}

cached_hard_links() {
    local first=$m
    echo one >"$e/a" && ln "$e/a" "$e/b" || exit 1
    attach "$transport" default cache=loose
    echo two >>"$m/$name/a" && sync "$m/$name/a" && echo three >>"$m/$name/b" &&
        echo four >>"$m/$name/a" && umount "$m" && m=$first || exit 1
    same "$e/a" <(printf '%s\n' one two three four)
}

# The kernel mounts tracefs on debugfs's "tracing" when that is first entered.
automount_point() {
    local debug
    debug=$(mktemp -d -p "$mounts")
    mount -t debugfs none "$debug" || exit 1
    export_directory "$debug" --user root --read-only
    attach tcp default
    ls "$m/tracing" >listed
    has listed '^README$'
    umount "$m"
}

# systemd runs as the first process of namespaces of its own, with no units but these.
service_waits_for_its_mount() {
    local units=$PWD/units
    mkdir "$units" 'my files' disk && echo mounted >disk/note || exit 1
    sed -e "s|^ExecStart=verbline|ExecStart=$verbline|" -e "s|/etc/verbline|$PWD|" \
        "$top/packaging/verbline-9p@.service" >"$units/verbline-9p@.service"
    printf '%s\n' "DIRECTORY=$PWD/my files" 'OPTIONS=--listen tcp://127.0.0.1:5642 --user root' >data.conf
    printf '%s\n' '[Mount]' "What=$PWD/disk" "Where=$PWD/my files" Options=bind \
        >"$units/$(systemd-escape -p --suffix mount "$PWD/my files")"
    echo '[Unit]' | tee "$units"/{sysinit,basic,local-fs}.target >/dev/null
    mount -t cgroup2 none /sys/fs/cgroup || exit 1
    container=lab SYSTEMD_UNIT_PATH=$units:/run/systemd/transient SYSTEMD_GENERATOR_PATH=/nowhere \
        unshare --pid --mount-proc --cgroup --kill-child \
        /lib/systemd/systemd --system --unit verbline-9p@data.service --log-target console \
        >systemd.log 2>&1 &
    until "$verbline" 9p ls tcp://127.0.0.1:5642 >listed 2>ls.log; do sleep 0.5; done
    has listed '^note$'
}

atomic_append() {
    mkdir shared && touch shared/log
    export_directory shared --user root --atomic-append
    attach rdma default
    local first=$m
    attach tcp default
    "$probe" append "$first/log" "$m/log" || exit 1
    same shared/log <(printf '%s\n' one two)
    same "$first/log" shared/log
    umount "$first" "$m"
}

squashed_and_full() {
    local disk
    disk=$(mktemp -d -p "$mounts")
    mount -t tmpfs -o size=256k,mode=777 small "$disk" && mkdir -m 700 "$disk/private" || exit 1
    export_directory "$disk"
    attach rdma default
    exits 1 dd if=/dev/zero of="$m/file" bs=64k count=8
    has client.log 'No space left on device'
    [ "$(stat -c %U "$disk/file")" = nobody ] || die "the file is not nobody's"
    exits 2 ls "$m/private"
    has client.log 'Permission denied'
    umount "$m"
}

each_user() {
    mkdir -m 777 shared
    export_directory shared --multi-user
    attach rdma default
    (umask 77 && setpriv --reuid 1234 --regid 1234 --clear-groups touch "$m/theirs") &&
        touch "$m/roots" || exit 1
    same <(stat -c %u:%g shared/theirs shared/roots) <(printf '%s\n' 1234:1234 0:0)
    exits 1 setpriv --reuid 1235 --regid 1235 --clear-groups cat "$m/theirs"
    has client.log 'Permission denied'
    mkdir -m 711 shared/bin && install -m 711 /bin/true shared/bin || exit 1
    exits 0 setpriv --reuid 1234 --regid 1234 --clear-groups \
        sh -c "$m/bin/true && ! cat $m/bin/true && mkdir -m 2775 $m/team"
    same <(stat -c %a:%g shared/team) <(echo 2775:1234)
    umount "$m"
}

# A copy of the disk is all that a power cut would leave.
fsync_reaches_the_disk() {
    local disk
    disk=$(mktemp -d -p "$mounts")
    modprobe -a loop ext4 && truncate -s 8M image && mkfs.ext4 -q image &&
        mount -o loop,commit=600 image "$disk" && head -c 100k /dev/urandom >file || exit 1
    export_directory "$disk" --user root
    attach rdma default
    dd if=file of="$m/synced" conv=fsync status=none bs=1M && cp file "$m/cached" &&
        cp image cut && umount "$m" && mount -o loop cut "$m" || exit 1
    same file "$m/synced"
    ! cmp -s file "$m/cached" || die "a file that was not synced is there too"
}

own_client() {
    mkdir -m 777 shared && head -c 2000001 /dev/urandom >file
    export_directory shared --listen "$ip":0 "${patient[@]}"
    local own=${address%%$'\n'*}
    exits 0 "$verbline" 9p put -v "rdma://$ip:${port[rdma]}" file "${patient[@]}"
    has client.log '^connected via rdma'
    exits 0 env VERBLINE_PATHS=rdma "$verbline" 9p cat -v "$own" file "${patient[@]}"
    has client.log '^connected via rdma'
    same file client.out
}

# The receives for 1 MiB messages do not fit, so the mount gets smaller ones.
little_locked_memory() {
    mkdir -m 777 shared && head -c 1000001 /dev/urandom >file
    start /dev/null server.out with_8m_locked "$verbline" 9p serve shared --listen rdma://"$ip":0
    m=$(mktemp -d -p "$mounts")
    mount -i -t 9p -o "trans=rdma,port=${address##*:},msize=1048576" "$ip" "$m" &&
        dd if=file of="$m/file" bs=1M status=none && umount "$m" || exit 1
    same file shared/file
    has server.log 'gets an msize of 131072, not 1048576: .*locked-memory limit'
}

# ---- Two hosts ----

# Host A: says in the export what the file's checksum is, and when it no longer has "open" open.
serve_the_pair() {
    "$verbline" 9p serve "$exported" --user root --liveness 2s --listen rdma://$ip \
        --listen tcp://$ip &
    until [ -e "$exported/sent" ]; do sleep 0.5; done
    (cd "$exported" && cksum file >sum.new && mv sum.new sum)
    until [ -s "$exported/open" ]; do sleep 0.5; done
    until [ "$(descriptors $! '*/open')" = 0 ]; do sleep 0.5; done
    touch "$exported/closed"
    wait
}

file_between_hosts() {
    head -c 5000001 /dev/urandom >file
    until "$verbline" 9p ls tcp://"$ip" >/dev/null 2>&1; do sleep 0.3; done
    attach rdma default
    dd if=file of="$m/file" bs=1M status=none && touch "$m/sent" || exit 1
    until [ -e "$m/sum" ]; do sleep 0.2; done
    same "$m/sum" <(cksum file)
    local first=$m
    attach tcp default
    same file "$m/file"
    "$probe" locks "$first/locked" "$m/locked" && umount "$first" "$m"
}

cut_roce() {
    nft -f - <<<'table ip cut { chain in { type filter hook input priority 0; udp dport 4791 drop; }; }' ||
        exit 1
}

# The outage is longer than the liveness and all the retries of a probe together.
idle_mount_outlives_an_outage() {
    attach rdma default
    cut_roce
    sleep 15
    nft delete table ip cut
    timeout -s KILL 30 touch "$m/after" || die "the mount has ended"
    umount "$m"
}

# A mount with a lock is probed and lives. Once its packets are lost, its lock goes. One that only
# has a file open goes when its host comes again.
vanished_client() {
    attach rdma default
    (echo in use && exec sleep 1000) >"$m/open" &
    attach rdma default
    local first=$m
    "$probe" hold "$m/held" >holder.log &
    await holder.log locked $!
    attach tcp default
    sleep 8
    exits 1 "$probe" is-free "$m/held"
    echo alive >"$first/alive" || exit 1
    cut_roce
    until "$probe" is-free "$m/held"; do sleep 0.5; done
    [ ! -e "$m/closed" ] || die "a mount without locks was ended"
    attach tcp default
    until [ -e "$m/closed" ]; do sleep 0.5; done
}

# ---- The suites ----

# Linux's 9P client allows no retry, and Soft-RoCE's timer for one can run out on a busy machine.
shared_server() {
    local counter=/sys/class/infiniband/rxe0/ports/1/hw_counters/retry_exceeded_err
    [ ! -e $counter ] || lab_fault_counter=$counter
    cd "$work" && export_directory "$exported" --user root
}

case $2 in
quick)
    shared_server
    megabytes=2 tree=(examples/ninep) steps=150
    run large_file_rdma on rdma default large_file
    run large_file_rdma_1m on rdma 1048576 large_file
    run large_file_tcp on tcp default large_file
    run source_tree_rdma on rdma default source_tree
    run random_operations_rdma_8k on rdma 8192 random_operations
    run locks_rdma on rdma default locks
    run replaced_name_rdma on rdma default replaced_name
    run interrupted_reader_rdma on rdma default interrupted_reader
    run flush_of_a_waiting_read_rdma flush_of_a_waiting_read rdma
    run atomic_append atomic_append
    run squashed_and_full squashed_and_full
    run each_user each_user
    run own_client own_client
    ;;
more)
    shared_server
    run many_at_once_rdma on rdma default many_at_once
    run cached_appends_rdma on rdma default cached_appends
    run mapped_append_rdma on rdma default mapped_append
    run cached_hard_links_rdma on rdma default cached_hard_links
    run automount_point automount_point
    run service_waits_for_its_mount service_waits_for_its_mount
    run flush_of_a_waiting_read_tcp flush_of_a_waiting_read tcp
    run fsync_reaches_the_disk fsync_reaches_the_disk
    run little_locked_memory little_locked_memory
    ;;
full)
    shared_server
    for check in large_file source_tree git_repository many_entries locks interrupted_reader \
        random_operations; do
        run "${check}_$3_$4" on "$3" "$4" $check
    done
    ;;
serve) serve_the_pair ;;
pair)
    port=([rdma]=5640 [tcp]=564)
    run file_between_hosts file_between_hosts
    if [ -e /sys/class/infiniband/rxe0 ]; then
        run idle_mount_outlives_an_outage idle_mount_outlives_an_outage
        run vanished_client vanished_client
    fi
    ;;
esac
finish
