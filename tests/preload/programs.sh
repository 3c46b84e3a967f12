#!/usr/bin/env bash
# Runs Redis, nginx, PostgreSQL, rsync and git under verbline run: programs.sh BUILD
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
fetched=$("$here/fetch-programs" --cached) || skip "run tests/preload/fetch-programs first"
cp -a "$fetched/programs" "$work"
programs=$work/programs

# start_redis PORT ARGUMENT...
start_redis() {
    mkdir "$1"
    under "${how[@]}" -- "$programs/redis-server" --port "$1" --dir "$1" --save '' \
        --enable-debug-command yes --repl-diskless-sync-delay 0 "${@:2}" >"$1.log" 2>&1 &
    await_port "$1"
}

# was_promoted PERCENT: --promote random is meant to use TCP too, so there each way must have 5%.
was_promoted() {
    [ "$promote" = random ] || { left_tcp "$1" && return; }
    left_tcp 5
    (($(total bytes_tcp) * 19 >= $(total bytes_fast))) || die 'hardly a byte went back to TCP'
}

await_info() {
    until redis-cli -p "$1" info | grep -q "$2"; do sleep 0.05; done
}

redis_saves_and_feeds_a_replica() {
    local load port
    start_redis 7001
    under "${how[@]}" -- redis-benchmark -p 7001 -t set,lpush,get -r 20000 -d 200 -n 60000 -P 4 -q \
        >load.log 2>&1 &
    load=$!
    await_info 7001 'db0:keys=....'
    redis-cli -p 7001 bgsave >saving
    has saving 'Background saving started'
    start_redis 7002 --replicaof 127.0.0.1 7001
    ends 0 "$load" load.log
    await_info 7002 master_link_status:up
    exits 0 under "${how[@]}" -- redis-benchmark -p 7001 -t set,incr -r 1000 -n 10000 -q
    printf 'set last 1\nwait 1 60000\n' | redis-cli -p 7001 >waited
    has waited '^1$'
    await_info 7001 rdb_bgsave_in_progress:0
    redis-cli -p 7001 info >about
    has about rdb_last_bgsave_status:ok
    has about '^sync_full:1'
    redis-check-rdb 7001/dump.rdb >checked || die "$(cat checked)"
    same <(redis-cli -p 7001 debug digest) <(redis-cli -p 7002 debug digest)
    for port in 7002 7001; do redis-cli -p "$port" shutdown nosave; done
    until [ -z "$(ss -Hltn 'sport = 7001')" ] && (($(total promoted) >= 400)); do sleep 0.05; done
    was_promoted 30
}

nginx_reloads_under_load() {
    local nginx load
    cp "$down" file
    cat >nginx.conf <<END
daemon off; worker_processes 2; pid nginx.pid; error_log errors warn;
events { }
http {
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 500;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream self { server 127.0.0.1:7003; keepalive 4; }
    server { listen 127.0.0.1:7003; root .; location /short { return 200 "hello\n"; } }
    server {
        listen 127.0.0.1:7004; proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_max_temp_file_size 0;
        location / { proxy_pass http://self; }
    }
}
END
    under "${how[@]}" -- "$programs/nginx" -p "$PWD" -e errors -c nginx.conf &
    nginx=$!
    await_port 7004
    # As a browser does, curl dials again if a worker that ends has closed an idle connection.
    for load in 7003 7004; do
        under "${how[@]}" -- curl -sS --fail --fail-early "http://127.0.0.1:$load/short?[1-8000]" \
            >"$load".out 2>"$load".log &
        loads+=($!)
    done
    exits 0 under "${how[@]}" -- curl -sS --fail http://127.0.0.1:700{3,4,4,4}/file
    same client.out <(cat file file file file)
    # On plain TCP too, a worker of nginx 1.22 may end in the middle of a long file that it proxies.
    for _ in 1 2 3; do
        kill -HUP "$nginx"
        sleep 0.1
        exits 0 under "${how[@]}" -- curl -sS --fail http://127.0.0.1:700{3,3}/file
        same client.out <(cat file file)
    done
    for load in 0 1; do
        ends 0 "${loads[load]}" $((7003 + load)).log
        same $((7003 + load)).out <(yes hello | head -n 8000)
    done
    kill -QUIT "$nginx"
    ends 0 "$nginx" errors
    # Its own idle connections to the upstream are closed so too, as on TCP, and it tries another.
    ! grep -v 'while reading response header from upstream' errors || exit 1
    reported 'map(select(.promoted > 0)) | length >= 5'
    was_promoted 20
}

postgresql_forks_its_backends() {
    local user=() bin=$programs/postgresql server reach=(-h 127.0.0.1 -p 7005 -U bench)
    [ "$UID" != 0 ] || user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    chmod 777 .
    "${user[@]}" "$bin/initdb" -N -A trust -U bench --no-locale data >initdb.log 2>&1 ||
        die "$(cat initdb.log)"
    under "${how[@]}" -- "${user[@]}" "$bin/postgres" -D data -p 7005 -k '' -F 2>server.log &
    server=$!
    until "$bin/pg_isready" -q "${reach[@]}"; do sleep 0.05; done
    exits 0 under "${how[@]}" -- "$bin/pgbench" "${reach[@]}" -i postgres
    exits 0 under "${how[@]}" -- "$bin/pgbench" "${reach[@]}" -c 4 -j 2 -t 200 postgres
    has client.out 'processed: 800/800'
    exits 0 under "${how[@]}" -- "$bin/pgbench" "${reach[@]}" -S -C -t 30 postgres
    local dump=("$bin/psql" "${reach[@]}" -c 'copy (select * from pgbench_accounts order by aid) to stdout' postgres)
    exits 0 under "${how[@]}" -- "${dump[@]}"
    same client.out <("${dump[@]}")
    kill -INT "$server"
    ends 0 "$server" server.log
    ! grep -E 'ERROR|PANIC|could not' server.log || exit 1
    reported 'map(select(.promoted > 0)) | length >= 8'
    was_promoted 15
}

# Both start a connection in one process and use it in two, so little of it is promoted.
rsync_and_git_copy_a_tree() {
    cp -r "$here/../../src" tree
    cp "$up" tree
    printf 'use chroot = no\n[tree]\npath = %s\n' "$PWD/tree" >rsyncd.conf
    under "${how[@]}" -- rsync --daemon --no-detach --config rsyncd.conf --address 127.0.0.1 \
        --port 7006 --log-file rsync.log &
    await_port 7006
    exits 0 under "${how[@]}" -- rsync -a rsync://127.0.0.1:7006/tree copy
    diff -r tree copy || exit 1

    export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null
    git -C tree init -q && git -C tree add . &&
        git -C tree -c core.compression=0 -c user.name=test -c user.email=test@example.com commit -qm tree || exit 1
    under "${how[@]}" -- git daemon --export-all --listen=127.0.0.1 --port=7007 --base-path="$PWD" 2>git.log &
    await_port 7007
    exits 0 under "${how[@]}" -- git clone -q git://127.0.0.1:7007/tree clone
    diff -r -x .git tree clone || exit 1
    reported 'map(.connections) | add >= 3'
}

for promote in late now random; do
    how=(--promote "$promote")
    for name in redis_saves_and_feeds_a_replica nginx_reloads_under_load \
        postgresql_forks_its_backends rsync_and_git_copy_a_tree; do
        run "$promote-$name" "$name"
    done
done
finish
