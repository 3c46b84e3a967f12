add_executable(isolated isolated.c)
add_library(sluggish MODULE sluggish.c)
