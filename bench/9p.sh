#!/usr/bin/env bash
# Runs `verbline 9p serve` beside diod, with the same client (bench/9p.c) and the same file.
#
#   bench/9p.sh [BUILD_DIR]
#
# diod is always on loopback TCP. Each round runs it and then each of verbline's paths, and the
# result is the median of the rounds' ratios. Nothing is pinned, since diod uses many threads. The
# sizes are msizes; diod 1.0.24 agrees to 64 KiB at most, so that is what it uses beside 1 MiB. The
# status is 1 if a median misses its target.
#
# Settings: ROUNDS (5), TIME_EACH (250ms), DIOD_PORT (15564), DATA (/dev/shm, where the file goes),
#           CASES (a regular expression for the rows), and PATHS (tcp own-tcp shm; with RDMA_IP
#           also rdma and own-rdma). "own" is verbline's protocol, as on HOST:PORT.
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C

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

# Prints the median, the least and the greatest of an awk expression over a file's lines.
spread() {
    awk "{ printf \"%.6f\\n\", $2 }" "$1" | sort -g |
        awk '{ v[NR] = $1 }
             END { median = (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2
                   printf "%f %f %f\n", median, v[1], v[NR] }'
}

# row PATH CASE
row() {
    local file=$work/$1-$2 ours theirs ratio least most target='' verdict=''
    read -r ours _ < <(spread "$file" "\$1")
    read -r theirs _ < <(spread "$file" "\$2")
    read -r ratio least most < <(spread "$file" "\$1 / \$2")
    case $1-$2 in
    tcp-getattr-*) target=1.5 ;;
    tcp-*-64k-*) target=1.2 ;;
    esac
    if [ -n "$target" ]; then
        verdict=met
        awk "BEGIN { exit !($ratio >= $target) }" || verdict=MISSED status=1
    fi
    printf '%-9s %-14s %9.0f %9.0f %6.2f %6.2f to %-6.2f %s %s\n' \
        "$1" "${2/getattr-64k/getattr}" "$ours" "$theirs" "$ratio" "$least" "$most" "$target" "$verdict"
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

status=0
processor=$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo)
echo "$("$build/verbline" --version), $rounds rounds of $time, $(nproc) x $processor"
echo "getattr in requests per second, the rest in MiB per second; the last number is the depth"
printf '%-9s %-14s %9s %9s %6s %-16s %s\n' path case verbline diod ratio '  spread' target
for path in "${paths[@]}"; do
    for case in "${cases[@]}"; do row "$path" "$case"; done
done
exit $status
