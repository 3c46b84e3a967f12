set(cli ${PROJECT_SOURCE_DIR}/cli)
add_fuzzer(selftest ${cli}/bench_responder.c ${cli}/bench_round.c)
target_include_directories(fuzz_selftest PRIVATE ${cli} ${PROJECT_SOURCE_DIR}/include)
