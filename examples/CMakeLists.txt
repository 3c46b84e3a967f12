foreach(example blocking_client blockstore blockstore_client echo_server epoll_client one_sided)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE verbline)
endforeach()

add_subfolders()
