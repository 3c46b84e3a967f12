# shellcheck shell=bash
# Two new network namespaces, joined by two links, in which faults cannot touch the real network.
#
#   link   near (dials)   far (listens)
#   vbl0   10.213.0.1     10.213.0.2
#   vbl1   10.213.1.1     10.213.1.2

# Sets $holder to a process that is in a new namespace by now.
hold_namespace() {
    unshare --net sleep 3600 &
    holder=$!
    until [ "$(cat /proc/$holder/comm)" = sleep ]; do
        kill -0 $holder || exit 1
        sleep 0.01
    done
    [ ! /proc/$holder/ns/net -ef /proc/self/ns/net ] || exit 1
}

# Both replace their shell, so that $! is the program.
near() {
    exec nsenter --net="/proc/${near_holder:?}/ns/net" "$@"
}

far() {
    exec nsenter --net="/proc/${far_holder:?}/ns/net" "$@"
}

# Fails if this user or kernel cannot make them. They last as long as their two holders.
make_namespaces() {
    local n
    unshare --net ip link add vbl0 type veth peer name vbl1 2>/dev/null || return
    hold_namespace && near_holder=$holder
    hold_namespace && far_holder=$holder
    for n in 0 1; do
        (near ip link add vbl$n type veth peer name vbl$n netns "$far_holder") &&
            (near ip address add 10.213.$n.1/24 dev vbl$n) && (near ip link set vbl$n up) &&
            (far ip address add 10.213.$n.2/24 dev vbl$n) && set_link $n up || exit 1
    done
}

# set_link NUMBER up|down: neither end's sockets are told.
set_link() {
    (far ip link set "vbl$1" "$2")
}
