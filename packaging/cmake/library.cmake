# verbline_library(PART SOURCE...), where PART is verbline, 9p or rpc, makes and installs a shared
# and a static library from the same objects. For 9p, the targets are verbline_9p_objects,
# verbline_9p and verbline_9p_static, and users call the last two verbline::9p and
# verbline::9p_static.
function(verbline_library part)
  set(file verbline-${part})
  if(part STREQUAL "verbline")
    set(file verbline)
  endif()
  string(REPLACE - _ target ${file})

  add_library(${target}_objects OBJECT ${ARGN})
  set_target_properties(${target}_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                        C_VISIBILITY_PRESET hidden)
  target_include_directories(${target}_objects PRIVATE ${PROJECT_SOURCE_DIR}/include
                             ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target}_objects PRIVATE -Wconversion -Wshadow
                         -fno-semantic-interposition)

  add_library(${target} SHARED $<TARGET_OBJECTS:${target}_objects>)
  add_library(${target}_static STATIC $<TARGET_OBJECTS:${target}_objects>)
  foreach(kind "" _static)
    add_library(verbline::${part}${kind} ALIAS ${target}${kind})
    set_target_properties(${target}${kind} PROPERTIES OUTPUT_NAME ${file} EXPORT_NAME ${part}${kind})
    target_include_directories(${target}${kind} PUBLIC
                               $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    if(NOT part STREQUAL "verbline")
      target_link_libraries(${target}${kind} PUBLIC verbline${kind})
    endif()
  endforeach()
  verbline_needs(${target} PRIVATE Threads::Threads -pthread)

  set(map ${PROJECT_SOURCE_DIR}/packaging/verbline.map)
  set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                        LINK_DEPENDS ${map})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${map}")
  if(VERBLINE_INSTALL)
    verbline_install_library(${part} ${file} ${target})
  endif()
endfunction()

# verbline_needs(TARGET PRIVATE|PUBLIC IMPORTED_TARGET FLAG...) links both libraries to another.
# The installed package names it by its flags, so that finding verbline takes no other package.
function(verbline_needs target scope imported)
  foreach(library ${target} ${target}_static)
    target_link_libraries(${library} ${scope} $<BUILD_INTERFACE:${imported}>)
    foreach(flag ${ARGN})
      target_link_libraries(${library} ${scope} $<INSTALL_INTERFACE:${flag}>)
    endforeach()
  endforeach()
endfunction()

function(verbline_install_library part file target)
  # Outside /usr, the installed tree may be moved, or put elsewhere with --prefix.
  set(pc_prefix /usr)
  if(NOT CMAKE_INSTALL_PREFIX STREQUAL /usr)
    file(RELATIVE_PATH up ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
    set(pc_prefix "\${pcfiledir}/${up}")
    if(NOT part STREQUAL "verbline")
      set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH $ORIGIN)
    endif()
  endif()
  file(RELATIVE_PATH pc_libdir ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
  file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${file}.pc.in ${file}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${file}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

  install(TARGETS ${target} ${target}_static EXPORT verbline
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  verbline_install_header(${part})
endfunction()

function(verbline_install_header part)
  install(FILES ${PROJECT_SOURCE_DIR}/include/verbline/${part}.h
          DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/verbline)

  # Each function's name is a link to the page that describes it.
  file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/packaging/man/${part}/*.3)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
  set(links ${CMAKE_CURRENT_BINARY_DIR}/man/${part}/man3)
  file(REMOVE_RECURSE ${links})
  file(MAKE_DIRECTORY ${links})
  foreach(page ${pages})
    get_filename_component(name ${page} NAME)
    file(STRINGS ${page} line REGEX " \\\\- " LIMIT_COUNT 1)
    string(REGEX MATCHALL "vbl_[a-z0-9_]+" functions "${line}")
    string(REGEX REPLACE "\\.3$" "" own ${name})
    list(REMOVE_ITEM functions ${own})
    foreach(function ${functions})
      file(CREATE_LINK ${name} ${links}/${function}.3 SYMBOLIC)
    endforeach()
  endforeach()
  install(FILES ${pages} DESTINATION ${CMAKE_INSTALL_MANDIR}/man3)
  install(DIRECTORY ${links} DESTINATION ${CMAKE_INSTALL_MANDIR})
endfunction()
