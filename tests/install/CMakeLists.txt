# A user's project. lib.sh copies it out of the checkout, with its two programs.
cmake_minimum_required(VERSION 3.16)
project(user C)

if(URL)
  include(FetchContent)
  FetchContent_Declare(verbline GIT_REPOSITORY ${URL} GIT_TAG main)
  FetchContent_MakeAvailable(verbline)
else()
  find_package(verbline 0.2 REQUIRED COMPONENTS 9p rpc)
endif()

foreach(kind "" _static)
  add_executable(user${kind} installed_user.c)
  target_link_libraries(user${kind} PRIVATE verbline::verbline${kind})
  add_executable(protocols${kind} protocols.c)
  target_link_libraries(protocols${kind} PRIVATE verbline::9p${kind} verbline::rpc${kind})
endforeach()
install(TARGETS user_static)
