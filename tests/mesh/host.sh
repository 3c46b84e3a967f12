#!/usr/bin/env bash
# Tests verbline mesh on one machine without RDMA: host.sh BUILD_DIR SANITIZED_BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

sanitized=$(realpath "$2")/verbline
quick=(--time 5ms)

prints_the_matrices() {
    exits 0 mpirun -n 4 "$verbline" mesh "${quick[@]}"
    has client.out '^path +0 +1 +2 +3 $'
    has client.out '^ +2 +shm +shm +- +shm $'
    has client.out '^latency, us '
    has client.out '^ +0 +- ( +[0-9.]+[ *]){3}$'
    has client.out '^12 pairs.*: 0 failed, 0 fell back'
    same client.log /dev/null
}

# PMIx leaves its own memory behind.
marks_a_rank_on_tcp() {
    verbline=$sanitized ASAN_OPTIONS=detect_leaks=0 \
        exits 0 with_odd_rank 5 2 VERBLINE_PATHS=tcp "${quick[@]}" --json
    holds 'len(ranks) == 5 and [r["rank"] for r in ranks if r["lacks_path"]] == [2]
        and "VERBLINE_PATHS" in ranks[2]["why_not_rdma"]
        and all(p["path"] == "tcp" and p["fell_back"] for p in of(2))
        and all("not rdma: " in p["reason"] and "VERBLINE_PATHS" in p["reason"] for p in of(2))
        and all(p["path"] == "shm" and not p["fell_back"] for p in but(2))'
}

gives_the_reasons() {
    verbline=$sanitized ASAN_OPTIONS=detect_leaks=0 \
        exits 0 with_odd_rank 3 0 VERBLINE_PATHS=tcp :0 "${quick[@]}"
    has client.out '^rank 0 on .*: tcp \*$'
    has client.out '^ +1 +tcp\* +- +shm $'
    grep -A1 '^\* fell back: not shm: dialler: .*VERBLINE_PATHS' client.out >dialling
    has dialling '^    0 to 1, 0 to 2$'
    grep -A1 '^\* fell back: not shm: listener: .*VERBLINE_PATHS' client.out >listening
    has listening '^    1 to 0, 2 to 0$'
}

run_with_a_slow_rank() {
    exits 0 with_odd_rank 3 1 "LD_PRELOAD=$build/tests/mesh/libsluggish.so" tcp://127.0.0.1:0 \
        "${quick[@]}" --json
}

marks_a_slow_rank() {
    run_with_a_slow_rank
    # On a busy machine, the good pairs can be so slow that the bad ones do not stand out.
    for _ in 1 2 3; do
        (holds 'all(p["p50_us"] < 3000 for p in but(1))') >/dev/null && break
        run_with_a_slow_rank
    done
    holds 'all(p["slow"] and "latency is over" in p["reason"] for p in of(1))
        and not all(p["slow"] for p in but(1)) and report["fell_back"] == 0'
}

marks_pairs_that_fail() {
    exits 1 with_odd_rank 3 2 VERBLINE_PATHS=tcp "shm://mesh-$$" "${quick[@]}" --json
    holds 'all(p["failed"] and "VERBLINE_PATHS" in p["reason"] for p in of(2))
        and all(p["path"] == "shm" for p in but(2)) and ranks[2]["error"]'
}

takes_a_key() {
    exits 0 "$verbline" keygen key
    exits 0 "$verbline" keygen other
    exits 1 mpirun -n 2 "$verbline" mesh --key-file key --encrypt "${quick[@]}" --json : \
        -n 1 "$verbline" mesh --key-file other "${quick[@]}" --json
    holds 'all(p["failed"] and "key" in p["reason"] for p in of(2)) and report["failed"] == 4'
}

# with_lost_rank SCRIPT: rank 1 runs the script, with the command as its arguments.
with_lost_rank() {
    # shellcheck disable=SC2016 # each rank expands them
    exec mpirun -n 3 bash -c '[ "$PMIX_RANK" = 1 ] || exec "$@"; '"$1" - \
        "$verbline" mesh --time 200ms --timeout 1s -v
}

# The rank lives on, because mpirun itself ends the job if it exits after another has joined.
ends_when_a_rank_never_joins() {
    exits 1 with_lost_rank "sleep $patience"
    has client.log '^verbline: a rank has not joined'
}

# lose_a_rank SIGNAL: its shell lives on, so that the launcher sees no process end.
lose_a_rank() {
    exits 1 with_lost_rank '"$@" 2>rank.log &
        until grep -qs "connected to" rank.log; do sleep 0.02; done
        kill -'"$1"' $!; sleep '"$patience"
}

ends_when_a_rank_is_killed() {
    lose_a_rank KILL
    has client.log '^verbline: (rank 1 on .* has died|cannot wait for the other ranks)'
}

names_a_frozen_rank() {
    lose_a_rank STOP
    has client.log '^verbline: rank 1 on .* has died or is stuck: '
}

wrong_usage() {
    exits 1 "$verbline" mesh
    has client.log 'mpirun -n 4 verbline mesh'
    exits 2 "$verbline" mesh tcp+raw://127.0.0.1:0
    exits 2 mpirun -n 1 "$verbline" mesh
    has client.log 'two ranks'
    exits 2 mpirun -n 2 "$verbline" mesh pigeon://:0
    [ "$(grep -c '^verbline: .*pigeon' client.log)" = 1 ] || die "not said once: $(cat client.log)"
}

for test in prints_the_matrices marks_a_rank_on_tcp gives_the_reasons marks_a_slow_rank \
    marks_pairs_that_fail takes_a_key ends_when_a_rank_never_joins ends_when_a_rank_is_killed \
    names_a_frozen_rank wrong_usage; do
    run $test $test
done
finish
