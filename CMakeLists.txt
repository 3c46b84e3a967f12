cmake_minimum_required(VERSION 3.16)
project(verbline VERSION 0.0.1 LANGUAGES C)

include(GNUInstallDirs)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" top_level)
option(VERBLINE_TESTS "Build the tests and examples" ${top_level})
option(VERBLINE_WERROR "Treat warnings as errors" OFF)
set(VERBLINE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
# Lists cast between a node and the struct around it, which GCC has miscompiled without this.
add_compile_options(-fno-strict-aliasing -Wall -Wextra $<$<BOOL:${VERBLINE_WERROR}>:-Werror>)
if(VERBLINE_SANITIZE)
  add_compile_options(-fsanitize=${VERBLINE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${VERBLINE_SANITIZE})
endif()

function(add_subfolders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list ${lists})
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()

add_subdirectory(src)
foreach(part cli examples tests)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt AND (VERBLINE_TESTS OR part STREQUAL cli))
    add_subdirectory(${part})
  endif()
endforeach()
