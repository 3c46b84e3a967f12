#!/usr/bin/env bash
# Runs `verbline 9p serve` beside diod, with the same client (bench/9p.c) and the same file.
#
#   bench/9p.sh [BUILD_DIR]
#
# diod is always on loopback TCP. Each round runs it and then each of verbline's paths, and the
# result is the median of the rounds' ratios. Nothing is pinned, since diod uses many threads. The
# sizes are msizes; diod 1.0.24 agrees to 64 KiB at most, so that is what it uses beside 1 MiB. The
# file has 64 MiB. RDMA's speed means nothing under emulation, so set RDMA_IP only on a card.
#
# Settings: ROUNDS (5), TIME_EACH (250ms), DIOD_PORT (15564), DATA (/dev/shm, where the file goes),
#           CASES (a regular expression for the rows), and PATHS (tcp own-tcp shm; with RDMA_IP
#           also rdma and own-rdma). "own" is verbline's protocol, as on HOST:PORT.
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C
# shellcheck source-path=SCRIPTDIR source=table.sh
. "$(dirname "$0")/table.sh"

build=${1:-build} rounds=${ROUNDS:-5} time=${TIME_EACH:-250ms} port=${DIOD_PORT:-15564}
read -ra paths <<<"${PATHS:-tcp own-tcp shm${RDMA_IP:+ rdma own-rdma}}"
cases=(getattr-64k-{1,16} {read,write}-{64k,1MiB}-{1,16})
declare -A listen=([tcp]=tcp://127.0.0.1:0 [own-tcp]=127.0.0.1:0 [shm]=shm://verbline-9p-$$
    [rdma]=rdma://${RDMA_IP:-}:0 [own-rdma]=${RDMA_IP:-}:0) address=([diod]=tcp://127.0.0.1:$port)

die() {
    echo "9p.sh: $*" >&2
    exit 2
}

# serve NAME PATTERN COMMAND...
serve() {
    "${@:3}" >"$work/$1.log" 2>&1 &
    until grep -qs "$2" "$work/$1.log"; do
        kill -0 $! 2>/dev/null || die "$1 did not start: $(cat "$work/$1.log")"
        sleep 0.02
    done
}

# measure PATH CASE
measure() {
    local words path=${1#own-} result
    [ "$1" != diod ] || path=tcp
    IFS=- read -ra words <<<"$2"
    result=$(VERBLINE_PATHS=$path "$build/tests/ninep/9p_load" "${address[$1]}" "$work/export" \
        "${words[@]}" "$time")
    [ "${result#* }" = "$path" ] || die "$1 ran on ${result#* }"
    echo "${result% *}"
}

# row CASE
row() {
    local operation size depth unit=' MiB/s' target='' line path file share="\$1 / \$2"
    IFS=- read -r operation size depth <<<"$1"
    [ "$size" != 64k ] || target='>= 1.2'
    case $operation in
    getattr) unit=/s target='>= 1.5' ;;
    *) size=${size/k/ KiB} && operation+=" ${size/MiB/ MiB}" ;;
    esac
    line=("$operation" "$depth" "$(median "$work/${paths[0]}-$1" "\$2")$unit")
    for path in "${paths[@]}"; do
        file=$work/$path-$1
        [ "$path" != tcp ] || line+=("$(median "$file" "\$1")$unit")
        line+=("$(ratio "$file" "$share")")
        [ "$path" != tcp ] || line+=("$(judge "$target" "$file" "$share")")
    done
    cells "${line[@]}"
}

[ -x "$build/tests/ninep/9p_load" ] || die "build first, or name the build folder"
diod=$("$(dirname "$0")/../tests/ninep/fetch-diod")/diod
work=$(mktemp -d -p "${DATA:-/dev/shm}")
trap 'jobs -p | xargs -r kill 2>/dev/null || :; wait; rm -rf "$work"' EXIT
mkdir "$work/export"
head -c 64M /dev/zero >"$work/export/data"

"$diod" -f -n -N -u "$UID" -c /dev/null -l "127.0.0.1:$port" -e "$work/export" 2>"$work/diod.log" &
for path in "${paths[@]}"; do
    serve "$path" '^listening on' "$build/verbline" 9p serve "$work/export" --user "$UID" \
        --listen "${listen[$path]}"
    address[$path]=$(sed -n 's/^listening on //p' "$work/$path.log")
done
until "$build/verbline" 9p ls "${address[diod]}" --aname "$work/export" >/dev/null 2>&1; do
    kill -0 %1 2>/dev/null || die "diod did not start: $(cat "$work/diod.log")"
    sleep 0.05
done

mapfile -t cases < <(printf '%s\n' "${cases[@]}" | grep -E "${CASES:-.}")
for ((i = 0; i < rounds; i++)); do
    for case in "${cases[@]}"; do
        theirs=$(measure diod "$case")
        for path in "${paths[@]}"; do
            ours=$(measure "$path" "$case")
            echo "$ours $theirs" >>"$work/$path-$case"
        done
    done
done

columns=(operation 'in flight' diod)
for path in "${paths[@]}"; do
    case $path in
    tcp) columns+=("\`tcp://\`" ratio target) ;;
    own-*) columns+=("ratio, \`HOST:PORT\` on ${path#own-}") ;;
    *) columns+=("ratio, \`$path://\`") ;;
    esac
done
heading "${columns[@]}"
for case in "${cases[@]}"; do row "$case"; done
echo
echo "$rounds rounds of $time, beside Debian's diod, on 64 MiB in $(stat -f -c %T "$work")."
