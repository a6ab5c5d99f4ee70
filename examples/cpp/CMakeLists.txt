cmake_minimum_required(VERSION 3.22)
project(zerodrift_example LANGUAGES CXX)

if(NOT TARGET zerodrift::zerodrift)
  find_package(zerodrift 0.1 REQUIRED)
endif()

add_executable(train train.cc)
target_link_libraries(train PRIVATE zerodrift::zerodrift)
