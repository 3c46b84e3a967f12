#!/usr/bin/env bash
# Installs the Python package from source, as on a machine without rdma-core: python.sh BUILD
# shellcheck disable=SC2317 # `check` calls the tests
source tests/install/lib.sh
patience=500

pip_installs_the_folder_without_rdma_core() {
    copy_source
    mkdir pkgconfig
    cp "$(pkg-config --variable pcfiledir openssl)"/{openssl,libssl,libcrypto}.pc pkgconfig
    PKG_CONFIG_LIBDIR=$PWD/pkgconfig pip_installs ./source
    has client.out 'built without RDMA .install libibverbs-dev'
    lacks <(find source/build-python -name '*.o.d' -exec cat {} +) '/(infiniband|rdma)/'
}

check pip_installs_the_folder_without_rdma_core
finish
