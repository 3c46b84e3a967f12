add_executable(floor EXCLUDE_FROM_ALL floor.c)
add_subdirectory(model EXCLUDE_FROM_ALL)
