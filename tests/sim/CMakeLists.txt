add_custom_command(
  OUTPUT library.o variables.c
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/isolate.sh library.o variables.c
          $<TARGET_OBJECTS:verbline_objects>
  DEPENDS isolate.sh verbline_objects $<TARGET_OBJECTS:verbline_objects>
  COMMAND_EXPAND_LISTS)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(sim ${sources} library.o variables.c)
target_include_directories(sim PRIVATE ${PROJECT_SOURCE_DIR}/include ${RDMA_INCLUDE_DIRS})
# The checked longjmp refuses to change stacks.
target_compile_options(sim PRIVATE -U_FORTIFY_SOURCE)
if(VERBLINE_SANITIZE MATCHES address)
  target_compile_definitions(sim PRIVATE SANITIZED)
endif()
find_package(OpenSSL 3 REQUIRED)
target_link_libraries(sim PRIVATE OpenSSL::SSL)
