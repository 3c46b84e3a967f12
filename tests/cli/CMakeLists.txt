add_library(failing_close MODULE failing_close.c)
add_executable(names names.c)
target_link_libraries(names PRIVATE verbline_static)
