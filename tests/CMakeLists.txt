find_package(Threads REQUIRED)
find_package(OpenSSL REQUIRED)

add_library(check STATIC check.c)
target_include_directories(check PUBLIC .)

foreach(suite conformance unit)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.c)
  add_executable(${suite} ${sources})
  target_link_libraries(${suite} PRIVATE check verbline_static Threads::Threads)
endforeach()
target_include_directories(unit PRIVATE ../src)
target_link_libraries(conformance PRIVATE OpenSSL::Crypto)

# Built on request: the targets sim and fuzzers.
add_subdirectory(sim EXCLUDE_FROM_ALL)
add_subdirectory(fuzz EXCLUDE_FROM_ALL)
