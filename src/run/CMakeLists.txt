file(GLOB shared CONFIGURE_DEPENDS *.c)
file(GLOB preload CONFIGURE_DEPENDS calls/*.c preload/*.c)
file(GLOB relay CONFIGURE_DEPENDS relay/*.c)

# It is loaded into any program, so it takes the parts of the core that need nothing but libc.
add_library(verbline_run MODULE ${shared} ${preload} ../base/address.c ../base/error.c
            ../base/ps_file.c ../base/system.c ../base/units.c ../path/shm/copier.c ../path/shm/ring.c)
set_target_properties(verbline_run PROPERTIES OUTPUT_NAME verbline-run C_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# libc's headers promise that some arguments are never null, and the kernel must see those that are.
target_compile_options(verbline_run PRIVATE -fno-plt -fno-semantic-interposition -U_FORTIFY_SOURCE
                       -fno-delete-null-pointer-checks -ffunction-sections)
target_link_options(verbline_run PRIVATE LINKER:--gc-sections LINKER:-z,now
                    LINKER:-Bsymbolic-functions LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/run.map)
target_link_libraries(verbline_run PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_executable(verbline_relay ${shared} ${relay})
set_target_properties(verbline_relay PROPERTIES OUTPUT_NAME relay
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/verbline-run)
target_link_libraries(verbline_relay PRIVATE verbline_static)

foreach(target verbline_run verbline_relay)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
  target_compile_options(${target} PRIVATE -Wconversion -Wshadow)
endforeach()

if(VERBLINE_INSTALL)
  install(TARGETS verbline_run DESTINATION ${CMAKE_INSTALL_LIBDIR})
  install(TARGETS verbline_relay DESTINATION ${CMAKE_INSTALL_LIBDIR}/verbline-run)
endif()
