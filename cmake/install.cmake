# What `cmake --install` lays down: libraries, headers and the package for find_package(shardwise).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A Python build installs into the package, and the rest only with `--component cpp`.
set(shardwise_cpp_component COMPONENT cpp)
if(SKBUILD)
  list(APPEND shardwise_cpp_component EXCLUDE_FROM_ALL)
endif()

# Libraries and modules share one folder, and find each other there. EXPORT may follow `target`.
function(shardwise_install target)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} ${ARGN} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}
          ${shardwise_cpp_component})
  if(SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION shardwise)
  endif()
endfunction()

set(shardwise_config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardwise)
set(shardwise_version_file ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake)
write_basic_package_version_file(${shardwise_version_file} COMPATIBILITY SameMajorVersion)
install(FILES cmake/shardwise-config.cmake ${shardwise_version_file}
        DESTINATION ${shardwise_config_folder} ${shardwise_cpp_component})
install(EXPORT shardwise-targets NAMESPACE shardwise:: DESTINATION ${shardwise_config_folder}
        ${shardwise_cpp_component})

# The public headers and what they include. The engine's own stay behind, and so can change.
set(pending shardwise.h rule/entry.h verify/reference.h exec/module.h devices/registry.h
            devices/host/host_device.h devices/host/kernel.h devices/native/driver.h)
set(installed)
while(pending)
  list(POP_FRONT pending header)
  if(header IN_LIST installed)
    continue()
  endif()
  list(APPEND installed ${header})
  cmake_path(GET header PARENT_PATH folder)
  set(path ${PROJECT_SOURCE_DIR}/src/shardwise/${header})
  install(FILES ${path} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardwise/${folder}
          ${shardwise_cpp_component})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(STRINGS ${path} includes REGEX "^#include \"shardwise/")
  list(TRANSFORM includes REPLACE "^#include \"shardwise/([^\"]+)\".*" "\\1")
  list(APPEND pending ${includes})
endwhile()
