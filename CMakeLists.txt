cmake_minimum_required(VERSION 3.24)
project(shardwise VERSION 0.2.0 LANGUAGES CXX)

option(SHARDWISE_EXECUTOR "Build the executor, the host device and the verifier" ON)
option(SHARDWISE_MODULES "Build the modules for MPI, OpenCL and CUDA, where those are found" ON)
option(SHARDWISE_PYTHON "Build the Python extension" OFF)
option(SHARDWISE_TESTS "Build the C++ tests and benchmarks" OFF)
option(SHARDWISE_UNITY "Compile each folder as one unit" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)
include(cmake/install.cmake)
include(cmake/targets.cmake)
include(cmake/modules.cmake)

# Inference alone: it links nothing but Abseil.
shardwise_require(absl libabsl-dev CONFIG)
find_package(Threads REQUIRED)
shardwise_library(infer rules src/shardwise/base src/shardwise/layout src/shardwise/rule
                  src/shardwise/reshard src/shardwise/infer src/shardwise/solve
                  src/shardwise/graph src/shardwise/planner)
target_include_directories(shardwise_infer PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(shardwise_infer PUBLIC
  absl::base absl::flat_hash_map absl::hash absl::inlined_vector absl::span absl::status absl::statusor
  absl::str_format absl::strings PRIVATE Threads::Threads)

shardwise_require(nlohmann_json nlohmann-json3-dev)
shardwise_library(io src/shardwise/io)
target_link_libraries(shardwise_io PUBLIC shardwise::infer PRIVATE nlohmann_json::nlohmann_json)
include(cmake/proto.cmake)

if(SHARDWISE_EXECUTOR)
  shardwise_require(OpenBLAS libopenblas-dev CONFIG)
  shardwise_require(hwy libhwy-dev CONFIG)
  shardwise_library(exec src/shardwise/exec src/shardwise/comm src/shardwise/devices src/shardwise/devices/host
                    src/shardwise/devices/native src/shardwise/train
                    src/shardwise/verify src/shardwise/verify/references)
  target_compile_definitions(shardwise_exec PRIVATE SHARDWISE_VERSION="${PROJECT_VERSION}")
  # Neither changes a value, and without them loops with a root or a choice are not vectorised.
  target_compile_options(shardwise_exec PRIVATE -fno-math-errno -fno-trapping-math)
  target_include_directories(shardwise_exec SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
  target_link_libraries(shardwise_exec PUBLIC shardwise::io
                        PRIVATE ${OpenBLAS_LIBRARIES} hwy::hwy Threads::Threads ${CMAKE_DL_LIBS}
                                $<BUILD_INTERFACE:shardwise_proto>)
  include(cmake/devices.cmake)

  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  shardwise_module(comm_mpi IF MPI_CXX_FOUND FOLDERS src/shardwise/comm/mpi LINK MPI::MPI_CXX)
endif()

if(SHARDWISE_PYTHON)
  add_subdirectory(python)
endif()
if(SHARDWISE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(SHARDWISE_EXECUTOR)
    add_subdirectory(benchmarks)
  endif()
endif()
