#!/usr/bin/env bash
# Runs other projects' tests without verbline run and under it, and compares the results:
#   judges.sh BUILD quick|slow
# They must be the same under --promote now and --promote random as without.
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
fetched=$("$here/fetch-programs" --cached) || skip "run tests/preload/fetch-programs first"
[ "$2" = quick ] || patience=3000

# Each judge takes the words that go before its command, and prints a line for each of its tests.

python_judge() {
    : >results
    "${@:2}" /usr/bin/python3 "$here/python_judge.py" "$1" results >python.log 2>&1
    cat results
}

libuv_judge() {
    local name tests=$fetched/libuv/build/uv_run_tests_a
    export UV_RUN_AS_ROOT=1
    for name in $("$tests" --list | awk -v chosen="^($1)" '$1 ~ chosen { print $1 }'); do
        (cd "$fetched/libuv" && "${@:2}" "$tests" "$name") >"$name.log" 2>&1
        echo "$name $?"
    done
}

redis_judge() {
    local unit units=()
    for unit in $1; do units+=(--single "$unit"); done
    rm -rf tests src
    cp -r "$fetched/redis/tests" "$fetched/redis/utils" "$fetched/redis/redis.conf" .
    mkdir src
    ln -s /usr/bin/redis-{cli,benchmark,check-aof,check-rdb} "$fetched/programs/redis-server" src
    "${@:2}" tclsh tests/test_helper.tcl --clients 3 --durable --dont-clean --no-latency \
        "${units[@]}" >redis.log 2>&1
    # PSYNC2's tests draw their names and their count at random.
    sed -En 's/\x1b\[[0-9;]*m//g; s/ \([0-9]+ ms\)$//; s/[0-9]{4,}/N/g; /PSYNC2/s/[0-9]+/N/g
        /^\[(ok|err|exception)\]/p' redis.log | awk '!/PSYNC/ || !seen[$0]++'
}

# same_results JUDGE TESTS PERCENT: under --promote now, at least that much must leave TCP.
same_results() {
    local promote
    "$1" "$2" env | sort >plain
    [ -s plain ] || die "it ran no test: $(tail -qn 5 ./*.log)"
    for promote in now random; do
        install -m 666 /dev/null report
        "$1" "$2" "$verbline" run --report "$PWD/report" --promote "$promote" -- | sort >under
        [ -z "${KEEP:-}" ] || cp -r . "$KEEP/${PWD##*/}-$promote"
        diff plain under >differences || die "under --promote $promote: $(head -n 20 differences)"
        [ "$3" = none ] || left_tcp "$([ "$promote" = now ] && echo "$3" || echo 0)"
    done
}

build_libuv() {
    local folder=$fetched/libuv/build
    [ -x "$folder/uv_run_tests_a" ] ||
        { cmake -S "$fetched/libuv" -B "$folder" && cmake --build "$folder" -t uv_run_tests_a; } \
            >build.out 2>&1 || die "cannot build libuv's tests: $(tail build.out)"
}

libuv_tcp() {
    build_libuv
    same_results libuv_judge 'tcp|poll|shutdown|ipc|connection_fail|delayed_accept' 50
}

if [ "$2" = quick ]; then
    run python_test_poll same_results python_judge test_poll none
    run python_test_epoll same_results python_judge test_epoll 50
    run python_test_selectors same_results python_judge test_selectors none
    run python_test_socketserver same_results python_judge test_socketserver 10
    run python_test_httplib same_results python_judge test_httplib 10
    run redis_protocol same_results redis_judge 'unit/protocol unit/pubsub unit/type/incr' 50
else
    run python_test_socket same_results python_judge test_socket 50
    run python_test_ssl same_results python_judge test_ssl 50
    run python_test_asyncio same_results python_judge test_asyncio 50
    run libuv_tcp libuv_tcp
    run redis_suite same_results redis_judge '' 30
fi
finish
