#!/usr/bin/env bash
# The 9P commands on this host, against our server and diod: command.sh BUILD
# shellcheck disable=SC2317 # run calls the tests
here=$(realpath "$(dirname "$0")")
diod=$("$here/fetch-diod") || { echo "FAIL setup: cannot fetch diod" && exit 1; }
# shellcheck source=../cli/lib.sh
. "$here/../cli/lib.sh"
# shellcheck source=copies.sh
. "$here/copies.sh"
export LC_ALL=C.UTF-8

# export_on ADDRESS OPTION...
export_on() {
    mkdir -p export
    serve 9p serve export --user "$UID" --listen "$@"
}

make_tree() {
    mkdir -p tree/empty tree/a/b/c/d/e/f/g/h/i/j/k/l/m/n/o/p/q/r
    cp "$down" tree/large && touch tree/nothing && echo deep >tree/a/b/c/d/e/f/g/h/i/j/k/l/m/n/o/p/q/r/s
    echo odd >tree/$'new\nline and é' && ln -s /no/where tree/link
    install -m 755 /dev/null tree/program && touch -d 2001-02-03 tree/large
}

same_trees() {
    diff -r --no-dereference "$1" "$2" || exit 1
    same <(cd "$1" && find . ! -type l -printf '%p %m %Ts\n' | sort) \
        <(cd "$2" && find . ! -type l -printf '%p %m %Ts\n' | sort)
}

# copies PATH OPTION...
copies() {
    make_tree
    exits 0 "$verbline" 9p put -v "$address" tree "${@:2}"
    has client.log "^connected via $1"
    same_trees tree export/tree
    exits 0 "$verbline" 9p get "$address" /tree back "${@:2}"
    same_trees tree back
    exits 0 "$verbline" 9p cat "$address" tree/large tree/a/b/c/d/e/f/g/h/i/j/k/l/m/n/o/p/q/r/s "${@:2}"
    same client.out <(cat "$down" && echo deep)
    exits 0 "$verbline" 9p ls -l "$address" tree "${@:2}"
    has client.out '^-rw.* 3000001 2001-02-03 00:00 large$'
    has client.out '^l.* link -> /no/where$'
}

copies_over() {
    export_on "$1"
    VERBLINE_PATHS=$2 copies "${@:2}"
    kill -TERM "$server"
    ends 0 "$server" server.log
}

copies_with_diod() {
    mkdir export
    start_diod
    copies tcp --aname "$PWD/export"
    exits 1 "$verbline" 9p ls "$address"
    has client.log 'the aname may have to be the exported path'
}

diods_clients() {
    export_on tcp://127.0.0.1:0
    mkdir export/d && cp "$down" export/d/file
    exits 0 "$diod/diodls" -s "${address#tcp://}" -a "$PWD/export" -l d
    has client.out ' 3000001 .* file$'
    exits 0 "$diod/diodcat" -s "${address#tcp://}" -a "$PWD/export" d/file
    same "$down" client.out
}

several_listeners_and_a_key() {
    "$verbline" keygen key 2>/dev/null && mkdir -m 777 export && echo text >export/file || exit 1
    serve 9p serve export --listen 127.0.0.1:0 --listen tcp://127.0.0.1:0 --key-file key
    await server.log 'takes no key' "$server"
    local own standard
    read -r own standard < <(sed -n 's/^listening on //p' server.log | xargs)
    has server.log "^  mount -t 9p -o trans=tcp,port=${standard##*:} 127.0.0.1 /mnt$"
    has server.log "^  verbline forward tcp\+raw://127.0.0.1:5641 $own --key-file key &$"
    exits 1 "$verbline" 9p cat "$own" file
    has client.log key
    exits 0 only_shm "$verbline" 9p put -v "$own" "$down" copy --key-file key
    has client.log '^connected via shm'
    [ "$UID" != 0 ] || [ "$(stat -c %U export/copy)" = nobody ] || die "root was not squashed"
    exits 0 "$verbline" 9p cat "$standard" copy
    same "$down" client.out

    start /dev/null forward.out "$verbline" forward tcp+raw://127.0.0.1:0 "$own" --key-file key
    exits 0 "$diod/diodcat" -s "${address#*://}" -a / copy
    same "$down" client.out
}

# The relay records what crosses it. The keys come from pipes, which can be read only once.
a_key_encrypts_unless_both_trust_the_network() {
    export VERBLINE_PATHS=tcp
    "$verbline" keygen key 2>/dev/null && mkdir -m 777 export || exit 1
    echo confidential >export/file
    serve 9p serve export --listen 127.0.0.1:0 --listen 127.0.0.1:0 --listen tcp://127.0.0.1:0 \
        --key-file <(cat key) --trust-network
    await server.log 'takes no key' "$server"
    has server.log '^  verbline forward .* --trust-network &$'
    address=$(sed -n 's/^listening on 127.0.0.1://p' server.log | tail -n 1)
    python3 "$here/../cli/relay.py" "$address" >relay.out &
    await relay.out '^tcp://' $!
    address=$(sed 's|tcp://||' relay.out)
    exits 0 "$verbline" 9p cat "$address" file --key-file <(cat key)
    same client.out export/file
    ! grep -q confidential down || die "the file crossed in the clear"
    exits 0 "$verbline" 9p cat "$address" file --key-file key --trust-network
    has down confidential
}

as_stranger() {
    exec setpriv --reuid 12345 --regid 12345 --clear-groups "$@"
}

# roots_export_is_closed_to_other_users OPTION...
roots_export_is_closed_to_other_users() {
    [ "$UID" = 0 ] || skip "changing user takes root"
    local name=shm://ninep-$BASHPID
    mkdir -m 777 export && echo secret >export/file
    serve 9p serve export --listen "$name" "$@"
    exits 0 "$verbline" 9p put -v "$name" export/file copy
    has client.log '^connected via shm'
    exits 1 as_stranger "$verbline" 9p cat "$name" file --users root
    has client.log 'another user'
    # The server acts as this user, but it is root's.
    exits 1 unprivileged "$(ulimit -l)" env VERBLINE_PATHS=shm "$verbline" 9p cat "$name" file --users root
    has client.log 'another user'
    exits 0 "$verbline" 9p cat "$name" file

    serve 9p serve export --listen "$name-open" --users 12345 "$@"
    await server.log '^  mount ' "$server"
    has server.log "^  verbline forward \S+ $name-open &$"
    exits 0 as_stranger "$verbline" 9p cat "$name-open" file --users root
    same client.out export/file
    exits 0 "$verbline" 9p cat "$name-open" file
}

another_users_export_is_not_taken_for_ours() {
    [ "$UID" = 0 ] || skip "changing user takes root"
    mkdir -m 777 export && echo secret >file
    start /dev/null server.out as_stranger \
        "$verbline" 9p serve export --listen "shm://ninep-$BASHPID" --users root
    exits 1 "$verbline" 9p put "$address" file
    has client.log 'another user'
    holds export
    has server.log "^  verbline forward \S+ $address --users 12345 &$"
    exits 0 "$verbline" 9p put "$address" file --users 12345
    same file export/file
}

a_lost_path_is_resumed() {
    export VERBLINE_PATHS=tcp
    export_on 127.0.0.1:0
    cp "$down" export/file
    start /dev/null relay.out python3 "$here/relay.py" "${address##*:}" 1000000
    exits 0 "$verbline" 9p cat "$address" file
    has server.log '^cut$'
    same "$down" client.out
}

failures_are_told_and_lose_nothing() {
    mkdir export && echo old >export/file && echo mine >file
    start /dev/null server.out bash -c 'ulimit -f 1000 && exec "$@"' - \
        "$verbline" 9p serve export --user "$UID" --listen tcp://127.0.0.1:0
    exits 1 "$verbline" 9p put "$address" "$down" file
    has client.log 'File too large'
    same <(ls -A export && cat export/file) <(printf '%s\n' file old)
    exits 1 "$verbline" 9p get "$address" missing file
    has client.log 'cannot find missing: No such file'
    has file '^mine$'
    exits 1 "$verbline" 9p cat "$address" file/below / file
    has client.log 'Not a directory'
    has client.log 'Is a directory'
    has client.out '^old$'
    exits 1 "$verbline" 9p put "$address" file file file
    has client.log 'cannot copy into file: Not a directory'
    exits 1 "$verbline" 9p ls "${address#tcp://}"
    exits 0 "$verbline" 9p ls "$address"

    export_on tcp://127.0.0.1:0 --read-only
    exits 1 "$verbline" 9p put "$address" file new
    has client.log 'Read-only file system'
    export_on 127.0.0.1:0 --allow 10.0.0.0/8 --allow 127.0.0.9
    exits 1 "$verbline" 9p ls "$address"
    has client.log 'outside the allowed networks'
}

misuse() {
    exits 2 "$verbline" 9p serve .
    has client.log 'needs --listen'
    exits 2 "$verbline" 9p serve . --listen tcp://127.0.0.1:0 --allow 10.0.0.0/99
    has client.log 'is not a network'
    exits 2 "$verbline" 9p serve . --listen tcp://127.0.0.1:0 --key-file key
    has client.log 'take no key'
    exits 1 "$verbline" 9p serve missing --listen tcp://127.0.0.1:0
    has client.log 'cannot export missing: No such file'
    exits 2 "$verbline" 9p cat tcp://127.0.0.1:1
}

on_a_terminal() {
    script -qec "$(printf '%q ' "$@")" /dev/null
}

# Progress is due a quarter of a second after put has connected, which it has once it makes a file.
slow_input() {
    until [ "$(find export -type f | wc -l)" = 2 ]; do sleep 0.02; done
    sleep 0.3 && echo slow
}

terminals_get_escapes_and_progress() {
    export_on tcp://127.0.0.1:0
    touch export/$'a\e[2J\xc2\x9bé'
    exits 0 on_a_terminal "$verbline" 9p ls "$address"
    has client.out '^a\\033\[2J\\302\\233é'
    exits 0 "$verbline" 9p ls "$address"
    same client.out <(printf 'a\e[2J\xc2\x9bé\n')
    exits 0 on_a_terminal "$verbline" 9p put "$address" <(slow_input) piped
    has client.out 'MiB/s: '
    has client.out '1 file, '
}

get_stays_inside_its_target() {
    mkdir -p outside inside/target && echo safe >outside/victim
    ln -s "$PWD/outside" inside/target/planted && ln outside/victim inside/target/planted-file
    start /dev/null server.out python3 "$here/hostile.py" "$PWD/outside"
    exits 1 "$verbline" 9p get "$address" / inside/target
    has client.log "unsafe name ../escaped"
    has inside/target/good '^payload$'
    has client.log 'to inside/target/over: the target is a symbolic link'
    has inside/target/planted-file '^payload$'
    has outside/victim '^safe$'
    same <(find . -name escaped -o -perm /6000 -type f) /dev/null
}

# A target that became a link would lead the next get elsewhere.
get_keeps_what_its_target_is() {
    export_on tcp://127.0.0.1:0
    mkdir outside && ln -s "$PWD/outside" export/tree && mkfifo pipe
    exits 1 "$verbline" 9p get "$address" tree backup
    has client.log 'is a symbolic link'
    exits 1 "$verbline" 9p get "$address" tree pipe
    [[ ! -L backup && -p pipe ]] || die "a target became a link"
    exits 0 "$verbline" 9p get "$address" tree .
    [ -L tree ] || die "the link was not copied into the directory"

    echo second >export/file && echo first >both
    exits 0 "$verbline" 9p get "$address" file /dev/fd/3 3>>both
    same both <(printf '%s\n' first second)
}

the_example_serves_its_tree() {
    start /dev/null server.out "$build/examples/ninep/synthetic" tcp://127.0.0.1:0
    "$verbline" 9p cat "$address" bell >heard 2>reader.log &
    exits 0 "$verbline" 9p ls "$address"
    same client.out <(printf '%s\n' bell hello)
    echo ring >bell
    until [ -s heard ]; do exits 0 "$verbline" 9p put "$address" bell; done
    ends 0 $! reader.log
    has heard '^ring$'
    kill -TERM "$server"
    ends 0 "$server" server.log
}

run copies_over_tcp copies_over tcp://127.0.0.1:0 tcp
run copies_over_shm_with_small_messages copies_over 127.0.0.1:0 shm --msize 4k
for test in copies_with_diod diods_clients several_listeners_and_a_key a_lost_path_is_resumed \
    a_key_encrypts_unless_both_trust_the_network roots_export_is_closed_to_other_users \
    another_users_export_is_not_taken_for_ours failures_are_told_and_lose_nothing misuse \
    terminals_get_escapes_and_progress get_stays_inside_its_target get_keeps_what_its_target_is \
    the_example_serves_its_tree; do
    run $test $test
done
run roots_multi_user_export_is_closed_too roots_export_is_closed_to_other_users --multi-user
run_copies
finish
