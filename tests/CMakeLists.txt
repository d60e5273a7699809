shardwise_require(GTest "libgtest-dev and libgmock-dev" CONFIG)

# One program for each folder of tests.
function(shardwise_test name folder)
  shardwise_sources(sources tests/${folder})
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock_main)
  shardwise_compile_options(${name}_test)
  # The time goes into the libraries, and optimised test macros compile slowly.
  target_compile_options(${name}_test PRIVATE -O0)
  get_property(first GLOBAL PROPERTY shardwise_first_test)
  if(first)
    target_precompile_headers(${name}_test REUSE_FROM ${first})
  else()
    shardwise_precompile(${name}_test <gmock/gmock.h> <gtest/gtest.h>)
    set_property(GLOBAL PROPERTY shardwise_first_test ${name}_test)
  endif()
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

shardwise_test(threads threads shardwise::infer)

if(SHARDWISE_EXECUTOR)
  shardwise_test(exec exec shardwise::exec)
  shardwise_test(infer infer shardwise::exec)
  shardwise_test(verify verify shardwise::exec)
  shardwise_test(io io shardwise::exec)
  shardwise_test(devices devices shardwise::exec hwy::hwy)
  # There `opencl` has the work-groups and packs of a GPU, and so of `cuda`. Here it has a CPU's.
  # PoCL builds two kernels a second, so the tests of many kernels leave that to the Python sweeps.
  add_test(NAME devices_as_cpu COMMAND devices_test --gtest_brief=1
           --gtest_filter=*.L*/opencl:*.Half*/opencl:*.Strided*/opencl:*.Many*/opencl)
  # PoCL would spend most of the time optimising.
  set_tests_properties(devices devices_as_cpu PROPERTIES ENVIRONMENT POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable)
  set_property(TEST devices APPEND PROPERTY ENVIRONMENT SHARDWISE_OPENCL_AS_GPU=1)

  if(TARGET shardwise_device_cuda)
    shardwise_test(cuda_compile cuda shardwise::exec CUDA::nvrtc)
    target_sources(cuda_compile_test PRIVATE ${PROJECT_SOURCE_DIR}/src/shardwise/devices/cuda/compiler.cc)
  endif()

  shardwise_test(fuzz fuzz shardwise::exec)
  target_compile_definitions(fuzz_test PRIVATE SHARDWISE_FUZZ_INPUTS="${PROJECT_SOURCE_DIR}/tests/fuzz/inputs")
  add_subdirectory(fuzz/fuzzer)
endif()
