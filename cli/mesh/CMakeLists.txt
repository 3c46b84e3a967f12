option(VERBLINE_PMIX "Let verbline mesh find its peers through PMIx, if its headers are there" ON)

find_package(PkgConfig)
if(VERBLINE_PMIX)
  pkg_check_modules(PMIX QUIET pmix)
endif()

target_sources(verbline_command PRIVATE card.c judge.c mesh.c probe.c row.c show.c)
target_compile_definitions(verbline_command PRIVATE WITH_MESH)
if(VERBLINE_PMIX AND PMIX_FOUND)
  # The library is loaded when it is needed, so that no other command depends on it.
  target_sources(verbline_command PRIVATE launcher_pmix.c)
  target_include_directories(verbline_command SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
  target_compile_definitions(verbline_command PRIVATE PMIX_FOLDER="${PMIX_LIBDIR}/")
  target_link_libraries(verbline_command PRIVATE ${CMAKE_DL_LIBS})
else()
  message(STATUS "Without PMIx (libpmix-dev): verbline mesh will not run")
  target_sources(verbline_command PRIVATE launcher_none.c)
endif()
