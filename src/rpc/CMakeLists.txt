pkg_check_modules(TIRPC IMPORTED_TARGET GLOBAL libtirpc)
if(NOT TIRPC_FOUND)
  message(STATUS "libtirpc is missing, so libverbline-rpc is left out")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(verbline_rpc_objects OBJECT ${sources})
set_target_properties(verbline_rpc_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                      C_VISIBILITY_PRESET hidden)
target_include_directories(verbline_rpc_objects PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(verbline_rpc_objects PRIVATE PkgConfig::TIRPC)
target_compile_options(verbline_rpc_objects PRIVATE -Wconversion -Wshadow
                       -fno-semantic-interposition)

add_library(verbline_rpc SHARED $<TARGET_OBJECTS:verbline_rpc_objects>)
add_library(verbline_rpc_static STATIC $<TARGET_OBJECTS:verbline_rpc_objects>)
set_target_properties(verbline_rpc verbline_rpc_static PROPERTIES OUTPUT_NAME verbline-rpc)
set_target_properties(verbline_rpc PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_libraries(verbline_rpc PUBLIC verbline PkgConfig::TIRPC PRIVATE Threads::Threads)
target_link_libraries(verbline_rpc_static PUBLIC verbline_static PkgConfig::TIRPC
                      PRIVATE Threads::Threads)

configure_file(verbline-rpc.pc.in verbline-rpc.pc @ONLY)
install(TARGETS verbline_rpc verbline_rpc_static)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/verbline-rpc.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
