add_executable(counts main.c provider.c)
target_link_libraries(counts PRIVATE verbline_static)
target_include_directories(counts PRIVATE ${RDMA_INCLUDE_DIRS})
set_target_properties(counts PROPERTIES ENABLE_EXPORTS ON)
foreach(ours uncounted_clock_gettime tallied_epoll_wait boundless_getrlimit forbidden_socket
             nearest_dlvsym)
  string(REGEX REPLACE "^[a-z]+_(.*)" "\\1" theirs ${ours})
  target_link_options(counts PRIVATE LINKER:--wrap=${theirs},--defsym=__wrap_${theirs}=${ours})
endforeach()

add_executable(bulk_counts bulk.c card.c ../unit/main.c)
target_link_libraries(bulk_counts PRIVATE check model_workloads)
