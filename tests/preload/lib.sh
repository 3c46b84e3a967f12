# shellcheck shell=bash
# The harness for verbline run, which adds to the command's.
here=$(realpath "$(dirname "$0")")
# shellcheck source=../cli/lib.sh
. "$here/../cli/lib.sh"

cp -r "$build/libverbline-run.so" "$build/verbline-run" "$work" || exit 1

# under [OPTION...] -- COMMAND...: it replaces its shell, and reports to the test's own folder.
under() {
    [ -e report ] || install -m 666 /dev/null report
    exec "$verbline" run --report report "$@"
}

# total FIELD: its sum over the report.
total() {
    jq -s "map(.$1) | add // 0" report
}

# reported JQ_CONDITION: it holds of the array of the report's lines.
reported() {
    jq -se "$1" report >/dev/null || die "not $1: $(tail -n 8 report)"
}

# left_tcp PERCENT: at least so much of the bytes did.
left_tcp() {
    local fast tcp
    fast=$(total bytes_fast) tcp=$(total bytes_tcp)
    ((fast && fast * 100 >= $1 * (fast + tcp))) || die "$fast bytes left TCP, and $tcp did not"
}

await_port() {
    until [ -n "$(ss -Hltn "sport = $1")" ]; do sleep 0.02; done
}
