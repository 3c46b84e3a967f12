find_package(Threads REQUIRED)
add_executable(synthetic synthetic.c)
target_link_libraries(synthetic PRIVATE verbline_9p Threads::Threads)
