# setup.py takes the compiled layer from here. The links beside it make this folder importable.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(package ${CMAKE_CURRENT_BINARY_DIR}/verbline)

file(GLOB sources CONFIGURE_DEPENDS core/*.c)
add_library(verbline_python MODULE ${sources})
set_target_properties(verbline_python PROPERTIES PREFIX "" OUTPUT_NAME _core SUFFIX .abi3.so
                      C_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(verbline_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(verbline_python SYSTEM PRIVATE ${Python3_INCLUDE_DIRS})
target_compile_options(verbline_python PRIVATE -Wconversion -Wshadow -fno-plt)
target_link_libraries(verbline_python PRIVATE verbline_static)
# It has the library inside, and must not clash with another copy in the process.
target_link_options(verbline_python PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/core/exports.map)

file(GLOB modules CONFIGURE_DEPENDS verbline/*.py)
file(MAKE_DIRECTORY ${package})
foreach(module ${modules})
  get_filename_component(name ${module} NAME)
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()
