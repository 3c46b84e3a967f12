# What is installed besides the libraries.
include(CMakePackageConfigHelpers)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/verbline)
write_basic_package_version_file(verbline-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT verbline NAMESPACE verbline:: FILE verbline-targets.cmake DESTINATION ${package})
install(FILES cmake/verbline-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/verbline-config-version.cmake
        DESTINATION ${package})

if(VERBLINE_COMMAND)
  install(TARGETS verbline_command)
endif()
