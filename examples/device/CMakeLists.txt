# A vendor's device, built against an installed Shardwise. See docs/devices.md.
cmake_minimum_required(VERSION 3.24)
project(toy_device LANGUAGES CXX)

find_package(shardwise 0.2 REQUIRED)

add_library(shardwise_device_toy MODULE toy_device.cc)
set_target_properties(shardwise_device_toy PROPERTIES PREFIX "")
target_link_libraries(shardwise_device_toy PRIVATE shardwise::exec)
