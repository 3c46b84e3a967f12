#!/usr/bin/env bash
# Follows the README in a clean Debian 12, as a user who has sudo. Then it installs the packages and
# the wheel in another, which has no build tools to hide a missing dependency: chroot.sh BUILD
# shellcheck disable=SC2317 # `check` calls the tests
source tests/install/lib.sh
patience=900
[ $UID = 0 ] || { echo "skip chroot: it needs root" && exit; }
reader=$work/reader bare=$work/bare home=home/user/verbline

# inside ROOT: runs standard input there. Its mounts and processes end with it.
inside() {
    { echo "set -ex; cd /$home" && cat; } >"$1/script"
    # shellcheck disable=SC2016 # for the inner shell
    exits 0 unshare --mount --pid --fork --kill-child sh -c \
        'mount --bind "$0" "$0" && mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" &&
         exec chroot "$0" env -i /bin/su -l user -c "bash /script"' "$1" </dev/null
}

# steps HEADING: that section of the README as a script, which saves its programs as it says.
steps() {
    awk -v heading="## $1" '
        /^## / { chosen = $0 == heading }
        !chosen { next }
        /^```$/ { print "END"; saving = 0; next }
        saving { print; next }
        /^Save this/ { split($0, pieces, "`"); name = pieces[2] }
        /^```/ { print "cat >" name " <<\\END"; saving = 1 }
        /^    / { print substr($0, 5) }' "$top/README.md"
}

debian_installs() {
    local mirror
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(apt-get indextargets --format '$(REPO_URI)' | awk '/\/debian\/$/ && !seen++')
    exits 0 debootstrap --variant=minbase --include=sudo bookworm "$bare" "$mirror"
    cp /etc/hosts "$bare/etc/"
    apt-config dump Acquire | grep -i proxy >"$bare/etc/apt/apt.conf.d/proxy"
    exits 0 chroot "$bare" useradd -m -s /bin/bash user
    echo 'user ALL=NOPASSWD: ALL' >"$bare/etc/sudoers.d/user"
    cp -a "$bare" "$reader" && copy_source && mv source "$reader/$home" || exit
    exits 0 chroot "$reader" chown -R user: "/$home"
}

readme_installs() {
    inside "$reader" < <(steps Installing)
    install -d "$bare/$home" && cp "$reader/$home"/build-package/*.{deb,whl} "$bare/$home" || exit
    exits 0 chroot "$bare" chown -R user: "/$home"
}

readme_runs_redis() {
    inside "${1:-$reader}" < <(echo "export VERBLINE_RUN_REPORT=/$home/report" &&
        steps 'An unchanged program')
    [ "$(grep -c 'GET: .* requests per second' client.out)" = 2 ] || die "$(cat client.out)"
    has "${1:-$reader}/$home/report" '"promoted": 50,'
}

readme_runs_python() {
    inside "${1:-$reader}" < <(steps Python)
    same client.out <(echo "b'hello' shm")
}

readme_runs_c() {
    inside "${1:-$reader}" < <(steps C)
    same client.out <(echo hello)
}

# In the lab, because this kernel may have no 9P client. A guest is some 30 times slower, so the
# pause in which the server starts is longer too.
readme_mounts() {
    { echo 'set -ex' && steps 'A mount' | sed 's/^sleep 1$/sleep 15/'; } >"$reader/script"
    cd "$reader" || exit
    exits 0 "$top/tools/lab" 'mount -t proc proc proc && mount --rbind /dev dev &&
        mount -t tmpfs none tmp && modprobe 9pnet_fd && chroot . bash /script'
    [ "$(grep -c '^hello' client.out)" = 2 ] || die "$(cat client.out)"
}

wheel_installs() {
    cp "$top/tests/install/user.py" "$bare/$home"
    inside "$bare" <<'END'
sudo apt-get update -qq
sudo apt-get install -qq --no-install-recommends python3-venv >/dev/null
python3 -m venv venv
venv/bin/pip install -q --no-index ./*.whl
venv/bin/python user.py
END
    has client.out "^$version shm a message "
}

packages_install() {
    inside "$bare" <<<'sudo apt-get install -qq --no-install-recommends ./*.deb gcc pkg-config'
    readme_runs_redis "$bare"
    readme_runs_python "$bare"
    readme_runs_c "$bare"
}

check debian_installs
[ $failures != 0 ] || check readme_installs
[ $failures != 0 ] || check readme_runs_redis readme_runs_python readme_runs_c readme_mounts \
    wheel_installs packages_install
finish
