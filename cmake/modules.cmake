# An optional part that exec/module.h loads on first use: shardwise_<name>.so.
#
#   shardwise_module(comm_mpi IF MPI_CXX_FOUND FOLDERS src/shardwise/comm/mpi LINK MPI::MPI_CXX)
#
# It is left out unless every variable after IF is true. Its target is shardwise_<name>.
function(shardwise_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "IF;FOLDERS;LINK")
  foreach(condition SHARDWISE_MODULES ${arg_IF})
    if(NOT ${condition})
      message(STATUS "Shardwise: leaving out the module ${name}, since ${condition} is false")
      return()
    endif()
  endforeach()
  set(target shardwise_${name})
  shardwise_sources(sources ${arg_FOLDERS})
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES
    PREFIX "" CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(${target} PRIVATE shardwise::exec ${arg_LINK})
  # Clang leaves a sanitizer's functions to the program that loads the module.
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  shardwise_compile_options(${target})
  shardwise_install(${target})
endfunction()
