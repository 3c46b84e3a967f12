find_package(Threads REQUIRED)

add_library(check STATIC check.c)
target_include_directories(check PUBLIC .)

foreach(suite conformance unit)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.c)
  add_executable(${suite} ${sources})
  target_link_libraries(${suite} PRIVATE check verbline_static Threads::Threads)
endforeach()
target_include_directories(unit PRIVATE ../src)
