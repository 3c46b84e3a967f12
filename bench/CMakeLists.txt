add_executable(floor EXCLUDE_FROM_ALL floor.c)
