add_executable(floor EXCLUDE_FROM_ALL floor.c)
add_executable(calls EXCLUDE_FROM_ALL calls/ours.c)
target_link_libraries(calls PRIVATE verbline)
add_subdirectory(model EXCLUDE_FROM_ALL)
