if(NOT TARGET verbline_run)
  return()
endif()

add_executable(preload_tests main.c rig.c data.c limits.c order.c processes.c threads.c waits.c)
target_link_libraries(preload_tests PRIVATE check Threads::Threads ${CMAKE_DL_LIBS})

foreach(program lockstep storm)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE Threads::Threads)
endforeach()
