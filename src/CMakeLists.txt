# The library takes only their headers, and loads them at run time.
pkg_check_modules(RDMA REQUIRED IMPORTED_TARGET libibverbs librdmacm)
find_package(OpenSSL 3 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(ninep|rpc)/[^/]*$")
verbline_library(verbline ${sources})
target_include_directories(verbline_objects PRIVATE ${RDMA_INCLUDE_DIRS})
target_link_libraries(verbline_objects PRIVATE OpenSSL::SSL)
# The path of a message copies with libc, and stores neighbouring fields that are cheaper one by one.
target_compile_options(verbline_objects PRIVATE -fno-plt -fno-tree-slp-vectorize)
target_compile_definitions(verbline_objects PRIVATE VBL_VERSION="${PROJECT_VERSION}")
verbline_needs(verbline PRIVATE ${CMAKE_DL_LIBS} -l${CMAKE_DL_LIBS})
verbline_needs(verbline PRIVATE OpenSSL::SSL ${OPENSSL_LIBRARIES})

# The simulation and the sanitized tests hold the state machines to their rules after every step.
if(VERBLINE_TESTS AND VERBLINE_SANITIZE)
  set(checked verbline_objects)
elseif(VERBLINE_TESTS)
  set(checked verbline_checked)
  add_library(${checked} OBJECT EXCLUDE_FROM_ALL ${sources})
  foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS COMPILE_OPTIONS C_VISIBILITY_PRESET
                   POSITION_INDEPENDENT_CODE LINK_LIBRARIES)
    get_target_property(value verbline_objects ${property})
    set_property(TARGET ${checked} PROPERTY ${property} ${value})
  endforeach()
endif()
if(checked)
  target_sources(${checked} PRIVATE ../tests/invariants.c)
  target_compile_definitions(${checked} PRIVATE VBL_CHECKED)
  set(checked_library ${checked} PARENT_SCOPE)
endif()

if(VERBLINE_9P)
  add_subdirectory(ninep)
endif()
if(VERBLINE_RPC)
  add_subdirectory(rpc)
endif()
