add_library(sim_system OBJECT system.c)
target_include_directories(sim_system PRIVATE ../..)
target_link_libraries(sim_system PRIVATE fabric)

add_library(sim_card_tests OBJECT cards.c)
target_include_directories(sim_card_tests PRIVATE ../.. ${PROJECT_SOURCE_DIR}/include)

add_custom_command(
  OUTPUT tests.o stubs.c
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/embed.sh tests.o stubs.c $<TARGET_OBJECTS:sim_system>
          "$<FILTER:$<TARGET_OBJECTS:conformance>,EXCLUDE,/usage.c>" $<TARGET_OBJECTS:sim_card_tests>
  DEPENDS embed.sh sim_system conformance $<TARGET_OBJECTS:sim_system> sim_card_tests
          $<TARGET_OBJECTS:sim_card_tests>
  COMMAND_EXPAND_LISTS VERBATIM)
isolate(${checked_library} ${CMAKE_CURRENT_BINARY_DIR}/tests.o)

# The harness stays outside the simulation, under the names that the tests then have for it.
add_library(sim_harness OBJECT bridge.c ../../check.c)
target_include_directories(sim_harness PRIVATE ../..)
foreach(name check_at_most check_equal check_text earlier_runs excuse_stalls_of fail mark note
             skip)
  target_compile_definitions(sim_harness PRIVATE ${name}=sim_${name})
endforeach()

add_executable(sim_conformance library.o variables.c stubs.c)
target_include_directories(sim_conformance PRIVATE ../..)
target_link_libraries(sim_conformance PRIVATE fabric sim_system sim_harness)
