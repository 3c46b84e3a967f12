add_executable(striped striped.c)
target_link_libraries(striped PRIVATE verbline_static)
