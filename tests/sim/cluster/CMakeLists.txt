isolate(${checked_library})
add_executable(sim_cluster main.c rank.c library.o variables.c)
target_include_directories(sim_cluster PRIVATE ../..)
target_link_libraries(sim_cluster PRIVATE fabric)
