# shellcheck shell=bash
# Starting verbline mesh under Open MPI, and judging what it prints.
# shellcheck source=../cli/lib.sh
. "$(dirname "$0")/../cli/lib.sh"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_plm=isolated
export OMPI_MCA_odls_base_sigkill_timeout=0
export HWLOC_COMPONENTS=-gl,-opencl # or it looks for displays and graphics cards

if ! command -v mpirun >/dev/null || "$verbline" mesh 2>&1 | grep -q 'built without'; then
    echo "skip mesh: it takes Open MPI, and a build with PMIx"
    exit 0
fi

# with_odd_rank RANKS ODD_RANK SETTING ARGUMENT...: one rank has a variable that the others lack.
with_odd_rank() {
    # shellcheck disable=SC2016 # each rank expands them
    exec mpirun -n "$1" sh -c '[ "$PMIX_RANK" != "$1" ] || export "$2"; shift 2; exec "$@"' - \
        "$2" "$3" "$verbline" mesh "${@:4}"
}

# holds PYTHON_EXPRESSION: about client.out. `of(RANK)` are its pairs, `but(RANK)` the others.
holds() {
    python3 -S - "$1" <<'PYTHON' || die "not $1: $(cat client.out)"
import json, sys
report = json.load(open("client.out"))
pairs, ranks = report["pairs"], report["ranks"]
def of(rank): return [p for p in pairs if rank in (p["from"], p["to"])]
def but(rank): return [p for p in pairs if p not in of(rank)]
everyone = range(len(ranks))
assert [(p["from"], p["to"]) for p in pairs] == [(a, b) for a in everyone for b in everyone if a != b]
assert all(p["failed"] or p["p50_us"] > 0 and p["mib_per_s"] > 0 for p in pairs)
assert all(report[mark] == sum(p[mark] for p in pairs) for mark in ("failed", "fell_back", "slow"))
assert all(bool(p["reason"]) == (p["failed"] or p["fell_back"] or p["slow"]) for p in pairs)
sys.exit(not eval("(" + sys.argv[1] + ")"))
PYTHON
}
