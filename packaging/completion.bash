# shellcheck shell=bash
# Bash completion for verbline. It asks --help, so it knows what this build can do.

_verbline() {
    local word=$2 previous=$3 command=() help names choices each
    help=$("$1" --help 2>/dev/null)
    for each in "${COMP_WORDS[@]:1:COMP_CWORD-1}" ''; do
        names=$(sed -nE '/^Commands:/,/^$/s/^  ([a-z0-9]+) .*/\1/p' <<<"$help")
        if [[ -n $each && $'\n'$names$'\n' == *$'\n'"$each"$'\n'* ]]; then
            command+=("$each")
            help=$("$1" "${command[@]}" --help 2>/dev/null)
        fi
    done

    help=$(sed -n '/^Options:/,/^$/p' <<<"$help")
    if [[ $previous == -* && $help =~ \ "$previous"(,\ --[a-z-]+)?\ [A-Z]+\  ]]; then
        choices='' # a value, so file names are the best guess
    elif [[ $word == -* ]]; then
        choices=$(sed -nE 's/^  (-.,|   ) (--[a-z0-9-]+).*/\2/p' <<<"$help")
        choices=${choices:---help --version}
    elif [ "$COMP_CWORD" = 1 ]; then
        choices="$names help"
    else
        choices=$names
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word" | sort -u)
}

complete -o default -F _verbline verbline
