isolate(${checked_library})
add_executable(sim_calls main.c client.c server.c library.o variables.c)
target_include_directories(sim_calls PRIVATE ../..)
target_link_libraries(sim_calls PRIVATE fabric)
