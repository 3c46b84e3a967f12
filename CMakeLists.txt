cmake_minimum_required(VERSION 3.16)
project(verbline VERSION 0.2.0 LANGUAGES C)

include(CMakeDependentOption)
include(GNUInstallDirs)

# -DOPTION=OFF leaves a part out. Without RDMA there are only shared memory and TCP, and no command.
# The command needs libmicrohttpd, verbline run a 64-bit processor, and the tests need the command
# and 9P. Inside another project, the command, verbline run, installing and the tests are off by
# default. After cmake --install, install_manifest.txt in the build folder lists the files.
string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" top_level)
option(VERBLINE_RDMA "Build the RDMA paths, which takes rdma-core's headers" ON)
option(VERBLINE_9P "Build libverbline-9p" ON)
option(VERBLINE_RPC "Build libverbline-rpc, if libtirpc is there" ON)
option(VERBLINE_PMIX "Let verbline mesh find its peers through PMIx, if its headers are there" ON)
option(VERBLINE_PYTHON "Build the Python package, into python/ of the build folder" OFF)
cmake_dependent_option(VERBLINE_COMMAND "Build the command" ${top_level} VERBLINE_RDMA OFF)
cmake_dependent_option(VERBLINE_RUN "Build libverbline-run, for verbline run" ${top_level}
                       "CMAKE_SIZEOF_VOID_P EQUAL 8" OFF)
option(VERBLINE_INSTALL "Take part in cmake --install" ${top_level})
cmake_dependent_option(VERBLINE_TESTS "Build the tests and examples" ${top_level}
                       "VERBLINE_9P;VERBLINE_COMMAND" OFF)
option(VERBLINE_WERROR "Treat warnings as errors" OFF)
set(VERBLINE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ${top_level})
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

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
include(packaging/cmake/library.cmake)

add_subdirectory(src)
if(VERBLINE_COMMAND)
  add_subdirectory(cli)
endif()
if(VERBLINE_PYTHON)
  add_subdirectory(python)
endif()
if(VERBLINE_INSTALL)
  add_subdirectory(packaging)
endif()
if(VERBLINE_TESTS)
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
