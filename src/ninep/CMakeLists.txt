file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(verbline_9p_objects OBJECT ${sources})
set_target_properties(verbline_9p_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                      C_VISIBILITY_PRESET hidden)
target_include_directories(verbline_9p_objects PRIVATE ../../include)
target_compile_options(verbline_9p_objects PRIVATE -Wconversion -Wshadow -fno-semantic-interposition)

add_library(verbline_9p SHARED $<TARGET_OBJECTS:verbline_9p_objects>)
add_library(verbline_9p_static STATIC $<TARGET_OBJECTS:verbline_9p_objects>)
set_target_properties(verbline_9p verbline_9p_static PROPERTIES OUTPUT_NAME verbline-9p)
set_target_properties(verbline_9p PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_libraries(verbline_9p PUBLIC verbline PRIVATE Threads::Threads)
target_link_libraries(verbline_9p_static PUBLIC verbline_static PRIVATE Threads::Threads)

configure_file(verbline-9p.pc.in verbline-9p.pc @ONLY)
install(TARGETS verbline_9p verbline_9p_static)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/verbline-9p.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
