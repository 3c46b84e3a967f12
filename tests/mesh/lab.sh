#!/usr/bin/env bash
# Tests verbline mesh in a guest of the lab: lab.sh BUILD_DIR
# shellcheck disable=SC2317 # tests are called through `run`
[ -e /run/lab/boot ] || exit 1
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

hostname lab # Open MPI refuses the name "(none)"

# All ranks are on one host, where they would otherwise share memory.
marks_a_rank_without_rdma() {
    VERBLINE_PATHS=rdma,tcp exits 0 with_odd_rank 4 2 VERBLINE_PATHS=tcp --time 5ms --json \
        --timeout 60s
    holds 'len(ranks) == 4 and [r["rank"] for r in ranks if r["lacks_path"]] == [2]
        and all(p["path"] == "tcp" and p["fell_back"] for p in of(2))
        and all(p["reason"].startswith("not rdma: ") for p in of(2))
        and all("VERBLINE_PATHS" in p["reason"] for p in of(2))
        and all(p["path"] == "rdma" and not p["fell_back"] for p in but(2))'
}

takes_a_scheme() {
    exits 0 mpirun -n 2 "$verbline" mesh rdma://:0 --time 5ms --timeout 60s
    has client.out '^ +0 +- +rdma $'
    has client.out '^ +1 +rdma +- $'
}

run marks_a_rank_without_rdma marks_a_rank_without_rdma
run takes_a_scheme takes_a_scheme
finish
