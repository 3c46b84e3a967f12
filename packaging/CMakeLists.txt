# What is installed besides the libraries.
include(CMakePackageConfigHelpers)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/verbline)
write_basic_package_version_file(verbline-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT verbline NAMESPACE verbline:: FILE verbline-targets.cmake DESTINATION ${package})
install(FILES cmake/verbline-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/verbline-config-version.cmake
        DESTINATION ${package})

if(VERBLINE_COMMAND)
  install(TARGETS verbline_command)
  install(FILES man/verbline.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
          RENAME verbline)
  if(VERBLINE_9P)
    install(FILES verbline-9p@.service DESTINATION lib/systemd/system)
  endif()
endif()
