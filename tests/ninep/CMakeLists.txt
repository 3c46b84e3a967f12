add_executable(9p_load ${PROJECT_SOURCE_DIR}/bench/9p.c)
target_link_libraries(9p_load PRIVATE verbline_9p_static)
