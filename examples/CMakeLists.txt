foreach(example blocking_client blockstore blockstore_client echo_server epoll_client one_sided
        stream_server)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE verbline)
endforeach()

find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBUV QUIET IMPORTED_TARGET libuv)
if(LIBUV_FOUND)
  add_executable(libuv_server libuv_server.c)
  target_link_libraries(libuv_server PRIVATE verbline PkgConfig::LIBUV)
endif()

add_subfolders()
