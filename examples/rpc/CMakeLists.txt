find_program(RPCGEN rpcgen)
if(NOT TARGET verbline_rpc OR NOT RPCGEN)
  return()
endif()

# NAME.x becomes a library NAME_stubs, with NAME.h, the XDR routines, the client's stubs and the
# server's dispatcher.
function(add_protocol name)
  set(sources ${name}_xdr.c ${name}_clnt.c ${name}_svc.c)
  add_custom_command(
    OUTPUT ${name}.h ${sources} DEPENDS ${name}.x
    COMMAND ${CMAKE_COMMAND} -E remove -f ${name}.h ${sources}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${name}.x ${name}.x
    COMMAND ${RPCGEN} -h -o ${name}.h ${name}.x
    COMMAND ${RPCGEN} -c -o ${name}_xdr.c ${name}.x
    COMMAND ${RPCGEN} -l -o ${name}_clnt.c ${name}.x
    COMMAND ${RPCGEN} -m -o ${name}_svc.c ${name}.x)
  add_library(${name}_stubs STATIC ${sources})
  target_compile_options(${name}_stubs PRIVATE -w)
  target_include_directories(${name}_stubs PUBLIC ${CMAKE_CURRENT_BINARY_DIR}
                             ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name}_stubs PUBLIC PkgConfig::TIRPC)
endfunction()

add_protocol(notes)
add_protocol(nfs3)

foreach(program notes_client notes_server)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE notes_stubs verbline_rpc)
  add_executable(${program}_tirpc ${program}.c)
  target_compile_definitions(${program}_tirpc PRIVATE PLAIN_TIRPC)
  target_link_libraries(${program}_tirpc PRIVATE notes_stubs)
endforeach()

add_executable(nfs_server nfs_server.c nfs_files.c)
target_link_libraries(nfs_server PRIVATE nfs3_stubs verbline_rpc)
