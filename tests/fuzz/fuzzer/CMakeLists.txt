# scripts/fuzz builds these with the preset `fuzz`. Other builds list them for clang-tidy alone.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzzer.cc ../targets.cc)
add_executable(fuzz_seeds EXCLUDE_FROM_ALL seeds.cc)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
foreach(target fuzzer fuzz_seeds)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE shardwise::exec)
  shardwise_compile_options(${target})
endforeach()
