find_package(Threads REQUIRED)
find_package(OpenSSL REQUIRED)
pkg_check_modules(RDMA REQUIRED IMPORTED_TARGET libibverbs librdmacm)

add_library(check STATIC check.c)
target_include_directories(check PUBLIC .)

foreach(suite conformance unit)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.c)
  add_executable(${suite} ${sources})
  target_link_libraries(${suite} PRIVATE check verbline_static Threads::Threads)
endforeach()
target_include_directories(unit PRIVATE ../src)
target_link_libraries(conformance PRIVATE OpenSSL::Crypto PkgConfig::RDMA)
target_link_options(conformance PRIVATE LINKER:--wrap=vbl_call_ibv_modify_qp)

foreach(peer ceph_peer rping_peer)
  add_executable(${peer} interop/${peer}.c interop/peer.c)
  target_link_libraries(${peer} PRIVATE verbline_static)
endforeach()

# Built on request: the targets counts, sim and fuzzers.
add_subdirectory(counts EXCLUDE_FROM_ALL)
add_subdirectory(sim EXCLUDE_FROM_ALL)
add_subdirectory(fuzz EXCLUDE_FROM_ALL)

foreach(folder cli compat faults mesh ninep preload rpc)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
