pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.71)

file(GLOB sources CONFIGURE_DEPENDS *.c main/*.c)
add_executable(verbline_command ${sources})
set_target_properties(verbline_command PROPERTIES OUTPUT_NAME verbline
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_options(verbline_command PRIVATE -Wconversion -Wshadow)
target_link_libraries(verbline_command PRIVATE verbline_static PkgConfig::MICROHTTPD Threads::Threads
                      ${CMAKE_DL_LIBS})

# A folder here adds its commands to the target, if what they need is being built.
target_include_directories(verbline_command PRIVATE . ../src)
add_subfolders()
