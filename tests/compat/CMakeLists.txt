add_executable(talker talker.c)
target_link_libraries(talker PRIVATE verbline_static)

add_executable(layouts layouts.c ../unit/main.c)
target_include_directories(layouts PRIVATE ../../src)
target_link_libraries(layouts PRIVATE check verbline_static)
