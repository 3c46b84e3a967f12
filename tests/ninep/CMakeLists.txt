add_executable(9p_load ${PROJECT_SOURCE_DIR}/bench/9p.c)
target_link_libraries(9p_load PRIVATE verbline_9p_static)

add_executable(mounted mounted/main.c mounted/random.c)

add_executable(ninep rig.c files.c names.c requests.c)
target_include_directories(ninep PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ninep PRIVATE check verbline_9p_static Threads::Threads)
