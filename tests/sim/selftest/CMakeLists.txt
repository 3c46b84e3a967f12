set(cli ${PROJECT_SOURCE_DIR}/cli)
file(GLOB sources CONFIGURE_DEPENDS ${cli}/selftest/*.c)
foreach(name args bench_pattern bench_responder bench_round bench_serve doctor_machine echo
             histogram process report result session spelling)
  list(APPEND sources ${cli}/${name}.c)
endforeach()
add_library(sim_command OBJECT command.c ${sources})
target_include_directories(sim_command PRIVATE ${cli} ${PROJECT_SOURCE_DIR}/src
                                               ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(sim_command PRIVATE setrlimit=raise_limit)

set(embed ${CMAKE_CURRENT_SOURCE_DIR}/../conformance/embed.sh)
add_custom_command(
  OUTPUT command.o stubs.c
  COMMAND ${embed} command.o stubs.c $<TARGET_OBJECTS:sim_system> $<TARGET_OBJECTS:sim_command>
  DEPENDS ${embed} sim_system sim_command $<TARGET_OBJECTS:sim_system>
          $<TARGET_OBJECTS:sim_command>
  COMMAND_EXPAND_LISTS VERBATIM)
isolate(${checked_library} ${CMAKE_CURRENT_BINARY_DIR}/command.o)

# The command's arguments and its output are real. The fabric has a fail() of its own.
set(renames --localize-symbol=fail)
foreach(name getopt_long optarg optind optopt stdout stderr fileno fputs fputc fwrite putc putchar
             puts printf __printf_chk sprintf __sprintf_chk)
  list(APPEND renames --redefine-sym sim_${name}=${name})
endforeach()
add_custom_command(
  OUTPUT speaking.o
  COMMAND ${CMAKE_OBJCOPY} ${renames} library.o speaking.o
  DEPENDS library.o)

add_executable(sim_selftest main.c speaking.o variables.c stubs.c)
target_include_directories(sim_selftest PRIVATE ../..)
target_link_libraries(sim_selftest PRIVATE fabric sim_system)
target_link_options(sim_selftest PRIVATE LINKER:--wrap=remote_allows)
