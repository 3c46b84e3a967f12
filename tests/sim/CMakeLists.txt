find_package(OpenSSL 3 REQUIRED)

# isolate(TARGET...) makes library.o and variables.c of these object libraries or objects.
function(isolate)
  set(script ${PROJECT_SOURCE_DIR}/tests/sim/isolate.sh)
  list(TRANSFORM ARGV REPLACE "^[a-z_]+$" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_custom_command(
    OUTPUT library.o variables.c
    COMMAND ${script} library.o variables.c ${objects}
    DEPENDS ${script} ${ARGV} ${objects}
    COMMAND_EXPAND_LISTS)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX /main.c$)
add_library(fabric OBJECT ${sources})
target_include_directories(fabric PUBLIC ${PROJECT_SOURCE_DIR}/include ${RDMA_INCLUDE_DIRS})
target_link_libraries(fabric PUBLIC OpenSSL::SSL)
# The checked longjmp refuses to change stacks. The fabric's own branches are nothing to fuzz for.
target_compile_options(fabric PRIVATE -U_FORTIFY_SOURCE)
if(VERBLINE_SANITIZE MATCHES fuzzer)
  target_compile_options(fabric PRIVATE -fno-sanitize=fuzzer-no-link)
endif()
if(VERBLINE_SANITIZE MATCHES address)
  target_compile_definitions(fabric PUBLIC SANITIZED)
endif()

isolate(${checked_library})
add_executable(sim main.c library.o variables.c)
target_link_libraries(sim PRIVATE fabric)

add_subdirectory(calls)
add_subdirectory(conformance)
add_subdirectory(cluster)
add_subdirectory(selftest)
