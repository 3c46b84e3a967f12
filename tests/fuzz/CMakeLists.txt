# With fuzzer-no-link among the sanitizers these are libFuzzer's; otherwise they replay files.
add_custom_target(fuzzers)
function(add_fuzzer name)
  add_executable(fuzz_${name} ${name}.c ${ARGN})
  target_include_directories(fuzz_${name} PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
  if(VERBLINE_SANITIZE MATCHES fuzzer)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz_${name} PRIVATE replay.c)
  endif()
  add_dependencies(fuzzers fuzz_${name})
endfunction()

foreach(name address key oob_record packets records ring)
  add_fuzzer(${name})
  target_link_libraries(fuzz_${name} PRIVATE verbline_static)
endforeach()

# Its bridge sends to the target, and not to a connection.
set(run ${PROJECT_SOURCE_DIR}/src/run)
add_fuzzer(bridge ${run}/relay/bridge.c ${run}/lane.c ${run}/letter.c)
target_link_libraries(fuzz_bridge PRIVATE verbline_static)
target_compile_definitions(fuzz_bridge PRIVATE vbl_sendv=fuzz_sendv)

# Likewise its server hears the target.
set(call ${PROJECT_SOURCE_DIR}/src/call)
add_fuzzer(call ${call}/request.c ${call}/wire.c)
target_link_libraries(fuzz_call PRIVATE verbline_static)
foreach(name send sendv receive_into pause)
  target_compile_definitions(fuzz_call PRIVATE vbl_${name}=fuzz_${name})
endforeach()
target_compile_definitions(fuzz_call PRIVATE vbl_unpause=fuzz_ignore vbl_close=fuzz_ignore)

# Each protocol library's target.
file(GLOB others CONFIGURE_DEPENDS *.cmake)
foreach(other ${others})
  include(${other})
endforeach()

add_library(stranger OBJECT stranger.c)
target_include_directories(stranger PRIVATE ${PROJECT_SOURCE_DIR}/src ${RDMA_INCLUDE_DIRS})
isolate(${checked_library} stranger)
add_fuzzer(peer library.o variables.c)
target_link_libraries(fuzz_peer PRIVATE fabric)
