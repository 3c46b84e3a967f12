# The card's two libraries have rdma-core's sonames, so they keep to a folder of their own and are
# never installed. A program that links them has them loaded before libverbline asks for either.
add_library(card_ibverbs SHARED card/clock.c card/cq.c card/device.c card/keys.c card/pipe.c
            card/post.c card/qp.c)
add_library(card_rdmacm SHARED card/cm.c)
target_link_libraries(card_rdmacm PUBLIC card_ibverbs)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(card_ibverbs PRIVATE -mprfchw)
endif()
foreach(name ibverbs rdmacm)
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/card/${name}.map)
  set_target_properties(card_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1 LINK_DEPENDS ${map}
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/card
                        INTERPROCEDURAL_OPTIMIZATION ON)
  target_include_directories(card_${name} PUBLIC ${RDMA_INCLUDE_DIRS}
                             PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(card_${name} PRIVATE -fno-builtin-mempcpy -fno-semantic-interposition)
  target_link_options(card_${name} PRIVATE LINKER:--version-script=${map})
  target_link_libraries(card_${name} PUBLIC Threads::Threads)
endforeach()

# The counts suite uses these too.
add_library(model_workloads OBJECT bare.c ends.c host.c)
target_compile_options(model_workloads PRIVATE -fno-builtin-mempcpy -fno-builtin-bcopy)
target_link_libraries(model_workloads PUBLIC card_rdmacm verbline)
target_link_options(model_workloads INTERFACE LINKER:--no-as-needed)

add_executable(model floor.c main.c measure.c)
target_link_libraries(model PRIVATE model_workloads)
