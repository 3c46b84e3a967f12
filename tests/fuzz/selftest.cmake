set(selftest ${PROJECT_SOURCE_DIR}/cli/selftest)
add_fuzzer(selftest ${selftest}/responder.c ${selftest}/round.c)
target_include_directories(fuzz_selftest PRIVATE ${selftest}/.. ${PROJECT_SOURCE_DIR}/include)
