if(TARGET verbline_rpc_static)
  add_fuzzer(rpc)
  target_link_libraries(fuzz_rpc PRIVATE verbline_rpc_static)
endif()
