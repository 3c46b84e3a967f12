add_executable(names names.c)
target_link_libraries(names PRIVATE verbline_static)
