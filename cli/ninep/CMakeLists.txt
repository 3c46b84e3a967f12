file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(verbline_command PRIVATE ${sources})
target_compile_definitions(verbline_command PRIVATE WITH_NINEP)
target_link_libraries(verbline_command PRIVATE verbline_9p_static)
