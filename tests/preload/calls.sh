#!/usr/bin/env bash
# Runs the tests of single calls in each mode, and the seeded ones: calls.sh BUILD [SEEDS]
# shellcheck disable=SC2317 # tests are called through `run`
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
seeds=${2:-12} tests=$build/tests/preload
patience=$((120 + 3 * seeds))
"$verbline" keygen "$work/key" >/dev/null 2>&1

# in_mode MODE COMMAND...: `relayed` sends connections within this host through the relay too.
in_mode() {
    case $1 in
    plain) "${@:2}" ;;
    relayed)
        VERBLINE_RUN_RELAY_ALL=1 "$verbline" run --promote now --networks 127.0.0.1 \
            --key-file "$work/key" -- "${@:2}"
        ;;
    *) "$verbline" run --promote "$1" -- "${@:2}" ;;
    esac
}

same_as_tcp() {
    local seed
    export VERBLINE_RUN_REPORT=$PWD/report VERBLINE_RUN_SEED
    for ((seed = 1; VERBLINE_RUN_SEED = seed, seed <= seeds; seed++)); do
        "$tests/lockstep" "$seed" 2000 >plain || die "seed $seed fails on TCP"
        in_mode "$1" "$tests/lockstep" "$seed" 2000 >got || die "seed $seed fails"
        diff plain got >differences || die "seed $seed: $(head -n 4 differences)"
        ! grep WRONG got || die "seed $seed"
    done
    left_tcp "$2"
}

survives_storms() {
    local seed
    export VERBLINE_RUN_REPORT=$PWD/report VERBLINE_RUN_SEED
    for ((seed = 1; VERBLINE_RUN_SEED = seed, seed <= seeds; seed++)); do
        in_mode "$1" "$tests/storm" "$seed" || die "with seed $seed"
    done
    [ "$1" = plain ] || left_tcp "$2"
}

for mode in plain late now random relayed; do
    [[ $mode =~ ${ONLY:-} ]] || continue
    in_mode $mode "$tests/preload_tests" $mode || failures=$((failures + 1))
done
run lockstep-late same_as_tcp late 5
run lockstep-now same_as_tcp now 30
run lockstep-random same_as_tcp random 10
for mode in plain late now random relayed; do run storm-$mode survives_storms $mode 1; done
finish
