shardwise_require(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
shardwise_require(pybind11 "pybind11 from PyPI" 3.0.4 CONFIG)

shardwise_sources(sources python/bindings)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_core PRIVATE shardwise::exec)
target_compile_definitions(_core PRIVATE SHARDWISE_VERSION="${PROJECT_VERSION}")
shardwise_compile_options(_core)
shardwise_precompile(_core <pybind11/pybind11.h> <pybind11/stl.h>)
# Bindings are glue: -O3 would double their compile time for nothing.
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _core LIBRARY DESTINATION shardwise)
