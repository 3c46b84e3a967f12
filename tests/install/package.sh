#!/usr/bin/env bash
# The Debian packages, the wheel, pip and FetchContent, from outside the checkout. Nothing is
# installed on this machine: package.sh BUILD
# shellcheck disable=SC2046,SC2317 # pkg-config prints words; `check` calls the tests
source tests/install/lib.sh
patience=500
made=$work/made root=$work/root

packages_build() {
    local file
    cd "$top" && packaging/build "$made" >/dev/null || exit
    for file in {verbline,python3-verbline,libverbline{0,-9p0,-rpc0,-dev}}_"$version"_; do
        dpkg-deb -x "$made/$file"*.deb "$root" || exit
    done
}

packages_run_no_script() {
    local file
    for file in "$made"/*.deb; do
        dpkg-deb --ctrl-tarfile "$file" | tar t >control || exit
        # Debian's own scripts compile the Python package's files.
        [[ $file == */python3-* ]] || lacks control '(pre|post)(inst|rm)'
    done
    (cd "$root" && find . -path '*systemd*' ! -type d) >units
    same units <(echo ./usr/lib/systemd/system/verbline-9p@.service)
}

packages_only_recommend_rdma_core() {
    local file
    for file in "$made"/*.deb; do lacks <(dpkg-deb -f "$file" Depends) 'ibverbs|rdmacm'; done
    for file in "$made"/{verbline,libverbline0}_*.deb; do
        has <(dpkg-deb -f "$file" Recommends) 'libibverbs1, librdmacm1'
    done
}

packages_link_with_pkg_config() {
    local libdir
    libdir=$(echo "$root"/usr/lib/*-linux-*)
    copy_user
    cc installed_user.c $(PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_PATH=$libdir/pkgconfig \
        pkg-config --cflags --libs verbline) || exit
    moves_a_message env LD_LIBRARY_PATH="$libdir" ./a.out
}

packages_link_with_find_package() {
    with_cmake -DCMAKE_PREFIX_PATH="$root/usr"
}

packaged_command_moves_files() {
    verbline=$root/usr/bin/verbline transfer 127.0.0.1:0 shm
    exits 0 env VERBLINE_PATHS=shm,tcp "$root/usr/bin/verbline" selftest --time 100ms
    selftest_passed tcp
}

packaged_command_runs_unchanged_programs() {
    runs_unchanged_programs "$root/usr/bin/verbline"
}

packaged_python_works() {
    local folder=$root/usr/lib/python3/dist-packages
    python_package_works "$folder" env PYTHONPATH="$folder" /usr/bin/python3
}

pip_installs_the_wheel() {
    pip_installs "$made"/verbline-"$version"-cp311-abi3-*.whl
    lacks client.out 'built without'
}

pip_installs_from_git() {
    copy_source
    pip_installs "git+file://$PWD/source"
    lacks client.out 'built without'
}

fetch_content_links() {
    copy_source
    with_cmake -DURL="file://$PWD/source"
    # It brings neither its command and tests nor anything to install.
    lacks <(find build/_deps/verbline-build) '/(cli|tests|examples)$'
    exits 0 cmake --install build --prefix installed
    same <(find installed ! -type d) <(echo installed/bin/user_static)
}

check packages_build
[ $failures != 0 ] || check packages_run_no_script packages_only_recommend_rdma_core \
    packages_link_with_pkg_config packages_link_with_find_package \
    packaged_command_moves_files packaged_command_runs_unchanged_programs packaged_python_works \
    pip_installs_the_wheel pip_installs_from_git fetch_content_links
finish
