# shellcheck shell=bash
# The scripts of this folder print Markdown tables and then their conditions, which ./dev bench
# stores in docs/reference/figures.md. It finds a missed target by the word "missed" in its cell, so
# a script's own status says only whether it ran to the end.

# cells CELL...
cells() {
    printf '| %s ' "$@"
    echo '|'
}

# heading CELL...
heading() {
    cells "$@"
    printf '|---%.0s' "$@"
    echo '|'
}

# Prints the median, the least and the greatest of an awk expression over a file's lines.
# spread FILE EXPRESSION
spread() {
    awk "{ printf \"%.6f\\n\", $2 }" "$1" | sort -g |
        awk '{ v[NR] = $1 }
             END { median = (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2
                   printf "%f %f %f\n", median, v[1], v[NR] }'
}

# Prints the median with three significant digits. median FILE EXPRESSION
median() {
    spread "$@" | awk '{ printf "%.10g\n", sprintf("%.3g", $1) }' |
        sed -E ':more; s/^([0-9]+)([0-9]{3})/\1,\2/; t more'
}

# ratio FILE EXPRESSION
ratio() {
    spread "$@" | awk '{ printf "%.2f (%.2f to %.2f)\n", $1, $2, $3 }'
}

# Prints the target, which is like '<= 32' or is empty, and says so if a value misses it.
# verdict TARGET VALUE...
verdict() {
    local value shown=${1/<=/≤}
    [ -n "$1" ] || return 0
    printf %s "${shown/>=/≥}"
    for value in "${@:2}"; do
        awk "BEGIN { exit !($value $1) }" || { echo ', missed' && break; }
    done
}

# The same for a median. judge TARGET FILE EXPRESSION
judge() {
    verdict "$1" "$(spread "${@:2}" | cut -d ' ' -f 1)"
}
