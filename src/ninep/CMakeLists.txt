file(GLOB sources CONFIGURE_DEPENDS *.c)
verbline_library(9p ${sources})
