file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(verbline_command PRIVATE ${sources})
