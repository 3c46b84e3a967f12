# shellcheck shell=bash
# The part of command.sh that tests what get and put must do, and must never lose or leave. Most
# run with our server and with diod.
# shellcheck disable=SC2154 # command.sh and its harness set them

# Permissions must count, so root gives up its rights over files.
plain_user=()
[ $UID != 0 ] || plain_user=(setpriv --bounding-set '-dac_override,-dac_read_search,-fowner')

start_ours() {
    start /dev/null server.out "${plain_user[@]}" \
        "$verbline" 9p serve export --user "$UID" --listen tcp://127.0.0.1:0
}

start_diod() {
    # diod does not say which port it got, so this finds a free one.
    serve listen "tcp://$own_ip:0"
    kill "$server" && wait "$server"
    # It dies of a reply to a client that has gone, unless it ignores SIGPIPE as under systemd.
    env --ignore-signal=PIPE "${plain_user[@]}" "$diod/diod" -f -n -N -u "$UID" -c /dev/null \
        -l "${address#tcp://}" -e "$PWD/export" 2>diod.log &
    server=$!
    until "$verbline" 9p ls "$address" --aname "$PWD/export" >wait.log 2>&1; do sleep 0.05; done
}

# with SERVER TEST ARGUMENT...
with() {
    mkdir export && trap 'chmod -R u+rwx .' EXIT
    start_server=start_$1 && $start_server
    "${@:2}"
}

# nine VERB PATH...: replaces its shell.
nine() {
    exec "${plain_user[@]}" "$verbline" 9p "$1" --aname "$PWD/export" "$address" "${@:2}"
}

# holds DIRECTORY NAME...
holds() {
    [ "$(find "$1" -mindepth 1 -printf '%f\n' | sort | xargs)" = "${*:2}" ] ||
        die "$1 holds $(ls -A "$1")"
}

copies_as_cp_does() {
    "${plain_user[@]}" python3 "$here/like_cp.py" "$verbline" "$PWD/export" "$address"
}

# start_put TARGET [OPTION...]: a put that has written something, and waits for more on descriptor 3.
start_put() {
    rm -f pipe && mkfifo pipe
    nine put pipe "$@" 2>put.log &
    put=$!
    exec 3>pipe && echo unfinished >&3
    until grep -rqs unfinished export; do
        kill -0 $put 2>/dev/null || die "put has ended: $(<put.log)"
        sleep 0.01
    done
}

a_locked_directory_loses_nothing() {
    mkdir export/locked && echo old >export/locked/file && touch export/locked/empty
    chmod 555 export/locked
    exits 1 nine put export/locked/file locked
    has client.log 'they are the same file'
    exits 1 nine put "$down" locked/file
    has client.log 'takes no new file'
    has export/locked/file '^old$'

    start_put locked/empty
    kill -TERM $put && ends 1 $put put.log
    same export/locked/empty /dev/null
    exits 0 nine put "$down" locked/empty
    same "$down" export/locked/empty
}

nothing_is_copied_onto_itself() {
    mkdir -p export/tree/a/below && echo text >export/tree/file && ln export/tree/file export/twin
    local verb from to
    for verb in put get; do
        from=export to=
        [ $verb = put ] || from='' to=export
        exits 1 nine $verb "$from/tree/file" "$to/twin"
        has client.log 'they are the same file'
        exits 1 nine $verb "$from/tree" "$to/"
        has client.log 'they are the same file'
        [[ export/twin -ef export/tree/file && -s export/twin ]] || die "$verb replaced the file"
        exits 1 nine $verb "$from/tree" "$to/tree/a/below"
        has client.log 'cannot be copied into itself'
        holds export/tree/a/below a below file tree
        rm -r export/tree/a/below/tree
    done
}

a_signalled_put_leaves_nothing() {
    echo old >export/file
    local signal
    for signal in INT:1 TERM:1 HUP:129 USR1:1; do
        start_put file
        kill "-${signal%:*}" $put && ends "${signal#*:}" $put put.log
        holds export file
    done
    start_put file
    kill -KILL $put
    until [ "$(ls -A export)" = file ]; do sleep 0.02; done
    has export/file '^old$'

    # The server does not answer until put has given up on its first connection.
    start_put file
    kill -STOP "$server" && kill -TERM $put
    while [ "$(descriptors $put 'socket:*')" != 0 ]; do sleep 0.05; done
    kill -CONT "$server"
    ends 1 $put put.log
    holds export file
}

a_cut_put_leaves_nothing() {
    echo old >export/file
    start /dev/null relay.out python3 "$here/relay.py" "${address##*:}" 1000000
    address=tcp://$address exits 1 nine put "$down" file
    has server.log '^cut$'
    holds export file
    has export/file '^old$'
}

# Behind a relay and among other processes, the server cannot tell that put has died, and keeps its
# lock for the whole window. The key can be read only once.
a_killed_put_outwaits_the_resume_window() {
    export VERBLINE_PATHS=tcp
    "$verbline" keygen key 2>/dev/null && mkdir export || exit 1
    start /dev/null server.out unshare --map-root-user --pid --mount-proc --kill-child \
        "$verbline" 9p serve export --user root --listen 127.0.0.1:0 --key-file key
    python3 "$here/../cli/relay.py" "${address##*:}" >relay.out &
    await relay.out '^tcp://' $!
    address=$(sed 's|tcp://||' relay.out)
    start_put file --key-file <(cat key) --resume 12s
    kill -KILL $put
    until [ -z "$(ls -A export)" ]; do
        ! grep 'could not remove' put.log || die "$(<put.log)"
        sleep 0.1
    done
}

the_next_put_removes_what_a_crash_left() {
    echo new >new
    start_put file
    kill -KILL "$server" && wait "$server"
    exec 3>&-
    ends 1 $put put.log
    has put.log "could not remove the unfinished $(ls -A export)$"
    chmod 444 export/.verbline-*
    $start_server
    exits 0 nine put new file
    holds export file

    # The file of a put that is still running is not taken for abandoned.
    start_put file
    exits 0 nine put new file 3>&-
    has export/file '^new$'
    exec 3>&-
    ends 0 $put put.log
    has export/file '^unfinished$'
    holds export file
}

# without_proc COMMAND...: get can then name no unnamed file, just as on NFS.
without_proc() {
    # shellcheck disable=SC2016 # for the inner shell
    exec unshare --map-root-user --mount sh -c 'mount -t tmpfs -o mode=0 none /proc/$$/fd &&
        exec setpriv --bounding-set -dac_override,-dac_read_search "$@"' - "$@"
}

# a_failed_get_leaves_nothing WAY PATTERN: the pattern fits the file that is being written.
a_failed_get_leaves_nothing() {
    ("$1" true) || skip "it needs a mount namespace"
    mkdir target && echo old >target/file && truncate -s 1T export/file && cp "$down" export/large
    local signal get=("$verbline" 9p get --aname "$PWD/export" "$address")
    for signal in TERM HUP KILL; do
        "$1" "${get[@]}" file target --msize 4k 2>client.log &
        until [ "$(descriptors $! "$PWD/target/$2")" = 1 ]; do sleep 0.01; done
        kill -$signal $!
        wait $! 2>/dev/null && die "it succeeded after SIG$signal"
        while [[ $signal = KILL && $(ls -A target) != file ]]; do sleep 0.02; done
        holds target file
    done
    exits 1 "$1" prlimit --fsize=1000000 "${get[@]}" large target/file
    has client.log 'File too large'
    holds target file
    has target/file '^old$'
    exits 0 "$1" "${get[@]}" large target/file
    holds target file
    same "$down" target/file
}

descriptors_are_written_as_by_cp() {
    mkdir folder && echo new >export/file && echo 'old and longer' | tee folder/file open >/dev/null
    exits 0 nine get file /dev/fd/4/file 4<folder
    same export/file folder/file
    exits 0 nine get file /dev/fd/4 4<>open
    same export/file open
}

a_directory_has_its_mode_before_it_is_full() {
    mkdir -m 755 tree && truncate -s 1T tree/file && mv tree export
    umask 022
    nine get tree . --msize 4k 2>client.log &
    until [ -d tree ]; do sleep 0.01; done
    kill -KILL $!
    same <(stat -c %a tree) <(echo 755)
}

a_put_names_what_it_could_not_remove() {
    mkdir export/current
    start_put current/file
    mv export/current export/previous && mkdir export/current && exec 3>&-
    ends 1 $put put.log
    has put.log 'could not remove the unfinished .*\.verbline-'
}

owners_set_id_bits_and_devices_stay_behind() {
    mkdir -m 2777 export/tree && install -m 6777 /dev/null export/tree/program
    mkdir -m 700 private
    umask 027
    exits 0 nine get tree/. private
    exits 0 nine get tree back
    same <(stat -c %a private back back/program) <(printf '%s\n' 700 750 750)
    exits 1 nine put /dev/null .
    has client.log 'devices are not copied'

    [ $UID = 0 ] && mknod export/tree/null c 1 3 2>/dev/null || return 0
    chown 1234:1234 export/tree/program
    exits 1 nine get tree again
    has client.log 'devices are not copied'
    holds again program
    same <(stat -c %u:%g again/program) <(echo 0:0)
}

run_copies() {
    local peer test
    for peer in ours diod; do
        for test in copies_as_cp_does a_locked_directory_loses_nothing \
            nothing_is_copied_onto_itself a_signalled_put_leaves_nothing \
            the_next_put_removes_what_a_crash_left owners_set_id_bits_and_devices_stay_behind; do
            run ${test}_with_$peer with $peer $test
        done
    done
    run a_killed_put_outwaits_the_resume_window a_killed_put_outwaits_the_resume_window
    for test in a_cut_put_leaves_nothing descriptors_are_written_as_by_cp \
        a_directory_has_its_mode_before_it_is_full a_put_names_what_it_could_not_remove; do
        run $test with ours $test
    done
    run a_failed_get_leaves_nothing with ours a_failed_get_leaves_nothing plainly '#*'
    run a_failed_get_removes_its_temporary_name \
        with ours a_failed_get_leaves_nothing without_proc '.verbline-*'
}
