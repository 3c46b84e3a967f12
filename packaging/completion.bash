# shellcheck shell=bash
# Bash completion for verbline. It asks --help, so it knows what this build can do.

_verbline() {
    local word=$2 previous=$3 names command='' next='' help choices each
    names=$("$1" --help 2>/dev/null | sed -nE '1,/^$/s/^  verbline(( [a-z0-9]+)+) .*/\1 /p')
    for each in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $'\n'$names != *$'\n'"$command $each "* ]] || command+=" $each"
    done
    while IFS= read -r each; do
        [[ $each != "$command "* ]] || each=${each#"$command "} next+=" ${each%% *}"
    done <<<"$names"

    # shellcheck disable=SC2086 # one word or two
    help=$("$1" $command --help 2>/dev/null | sed -n '/^Options:/,/^$/p')
    if [[ $previous == -* && $help =~ \ "$previous"(,\ --[a-z-]+)?\ [A-Z]+\  ]]; then
        choices='' # a value, so file names are the best guess
    elif [[ $word == -* ]]; then
        choices=$(sed -nE 's/^ +(-., )?(--[a-z0-9-]+).*/\2/p' <<<"$help")
    else
        choices=$next
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word" | sort -u)
}

complete -o default -F _verbline verbline
