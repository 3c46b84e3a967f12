if(NOT TARGET nfs3_stubs)
  return()
endif()

add_protocol(probe)
add_executable(rpc_tests main.c rig.c service.c async.c blocking.c chunks.c compound.c idle.c
               keys.c late.c one_way.c records.c)
target_link_libraries(rpc_tests PRIVATE check probe_stubs verbline_rpc_static Threads::Threads)

find_path(GSSAPI_HEADERS gssapi/gssapi.h)
if(GSSAPI_HEADERS)
  add_executable(rpc_gss_tests main.c rig.c service.c gss.c)
  target_link_libraries(rpc_gss_tests PRIVATE check probe_stubs verbline_rpc_static Threads::Threads)
endif()

add_protocol(nfs4)
add_executable(nfs_client nfs_client.c)
target_link_libraries(nfs_client PRIVATE check nfs3_stubs nfs4_stubs verbline_rpc_static)

add_executable(nfs_user nfs_user.c)
target_link_libraries(nfs_user PRIVATE check)

add_executable(rpc_bench ${PROJECT_SOURCE_DIR}/bench/rpc.c)
target_link_libraries(rpc_bench PRIVATE verbline_rpc_static)
