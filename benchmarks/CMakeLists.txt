shardwise_require(benchmark libbenchmark-dev CONFIG)

foreach(name engine device_kernels)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE shardwise::exec benchmark::benchmark)
  shardwise_compile_options(${name})
endforeach()
