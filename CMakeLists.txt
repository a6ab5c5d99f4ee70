cmake_minimum_required(VERSION 3.22)
project(zerodrift VERSION 0.1.0 LANGUAGES CXX)

option(ZERODRIFT_PYTHON "Build the Python extension" ${SKBUILD})
option(ZERODRIFT_TESTS "Build the tests" OFF)
option(ZERODRIFT_BENCHMARKS "Build the benchmarks" OFF)
set(ZERODRIFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(cmake/dependencies.cmake)

# The arithmetic contract: the compiler may neither fuse nor reorder floating-point operations.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)
if(ZERODRIFT_SANITIZE)
  add_compile_options(-fsanitize=${ZERODRIFT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${ZERODRIFT_SANITIZE})
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "/src/bindings/")
add_library(zerodrift STATIC ${engine_sources})
add_library(zerodrift::zerodrift ALIAS zerodrift)
target_compile_features(zerodrift PUBLIC cxx_std_20)
target_include_directories(zerodrift PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(zerodrift PRIVATE $<BUILD_INTERFACE:zerodrift_internals>)

# For code that reaches past the public headers: the engine itself, bindings, tests, benchmarks.
add_library(zerodrift_internals INTERFACE)
target_include_directories(zerodrift_internals INTERFACE src)
target_link_libraries(zerodrift_internals INTERFACE ${zerodrift_dependencies})

if(ZERODRIFT_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(ZERODRIFT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(ZERODRIFT_BENCHMARKS)
  add_subdirectory(bench)
endif()
