#!/usr/bin/env bash
# Readies the conformance tests for isolate.sh: embed.sh OUT.o OUT.c SYSTEM.o OBJECT...
#
# Where SYSTEM.o has a sim_test_NAME, the tests call that for NAME. OUT.c has a weak sim_NAME for
# all else that they import, which skips the test that calls it.
set -euo pipefail
object=$1 stubs=$2 system=$3
shift 3

ld -r -o "$object" "$@"
nm "$system" | sed -n 's/.* [TD] sim_test_\(.*\)/\1 test_\1/p' >"$object.names"
objcopy --redefine-syms="$object.names" "$object"
{
    echo '#include "sim/sim.h"'
    nm -u "$object" | awk '$2 !~ /^(vbl|test)_/ { print "__attribute__((weak)) NOT_SIMULATED(" $2 ")" }'
} >"$stubs"
