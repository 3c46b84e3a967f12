find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(OpenSSL 3 REQUIRED)
pkg_check_modules(RDMA REQUIRED IMPORTED_TARGET libibverbs librdmacm)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c path/*.c proto/*.c conn/*.c)
add_library(verbline_objects OBJECT ${sources})
set_target_properties(verbline_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                      C_VISIBILITY_PRESET hidden)
target_include_directories(verbline_objects PRIVATE . ../include ${RDMA_INCLUDE_DIRS} ${OPENSSL_INCLUDE_DIR})
target_compile_definitions(verbline_objects PRIVATE VBL_VERSION="${PROJECT_VERSION}")
target_compile_options(verbline_objects PRIVATE -Wconversion -Wshadow -fno-semantic-interposition)

add_library(verbline SHARED $<TARGET_OBJECTS:verbline_objects>)
add_library(verbline_static STATIC $<TARGET_OBJECTS:verbline_objects>)
set_target_properties(verbline PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(verbline_static PROPERTIES OUTPUT_NAME verbline)
foreach(library verbline verbline_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE PkgConfig::RDMA OpenSSL::SSL Threads::Threads)
endforeach()

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(verbline.pc.in verbline.pc @ONLY)
install(TARGETS verbline verbline_static)
install(DIRECTORY ../include/verbline TYPE INCLUDE)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/verbline.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

add_subfolders()
