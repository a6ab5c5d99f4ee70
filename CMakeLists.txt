cmake_minimum_required(VERSION 3.22)

# The kernels are vectorised by hand, so -O3 would only add to the size and the build time.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Compiler flags of a release build")
endif()
project(zerodrift VERSION 0.1.0 LANGUAGES CXX)

# scikit-build-core sets SKBUILD to 2, which option() would read as OFF.
set(building_wheel OFF)
if(SKBUILD)
  set(building_wheel ON)
endif()
option(ZERODRIFT_PYTHON "Build the Python extension" ${building_wheel})
option(ZERODRIFT_TESTS "Build the tests" OFF)
option(ZERODRIFT_BENCHMARKS "Build the benchmarks" OFF)
option(ZERODRIFT_UNITY "Compile several sources to a translation unit" ON)
option(ZERODRIFT_STANDALONE "Link programs that need no library but the C library" OFF)
set(ZERODRIFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(ZERODRIFT_TEST_SUITES "" CACHE STRING "Keep only the test suites that start with one of these")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# With paths taken relative to the checkout, every clone shares one cache.
find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env "CCACHE_BASEDIR=${CMAKE_SOURCE_DIR}" CCACHE_NOHASHDIR=1 "${CCACHE_PROGRAM}")
endif()

include(cmake/dependencies.cmake)
include(cmake/unity.cmake)

# The arithmetic contract: the compiler may neither fuse nor reorder floating-point operations.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)
if(ZERODRIFT_STANDALONE)
  add_link_options(-static-libstdc++ -static-libgcc)
  set(standalone_sources ${PROJECT_SOURCE_DIR}/tools/gpu_kit/arc4random.cc)
endif()
if(ZERODRIFT_SANITIZE)
  add_compile_options(-fsanitize=${ZERODRIFT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${ZERODRIFT_SANITIZE})
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "/src/(bindings|comm/mpi)/")
if(ZERODRIFT_UNITY)
  # Highway includes the first again for each instruction set, and the CUDA kernels replace the other.
  set(alone ${PROJECT_SOURCE_DIR}/src/kernels/cpu/targets.cc
            ${PROJECT_SOURCE_DIR}/src/kernels/cuda/not_built.cc)
  list(REMOVE_ITEM engine_sources ${alone})
  merge_folders(engine_sources hot_units ${PROJECT_SOURCE_DIR}/src "base|tensor|kernels|comm")
  # The rest only hands work to the kernels, and -O1 compiles it in much less time.
  merge_folders(engine_sources cold_units ${PROJECT_SOURCE_DIR}/src
                "io|sequence|model|policy" "autograd|ops|generate|learn|plan" "serve|executor"
                "sources|train|api" "reward")
  set_source_files_properties(${cold_units} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
  if(ZERODRIFT_SANITIZE MATCHES address)
    # Otherwise a tile's accumulators stay in memory, and each use of one is checked.
    set_source_files_properties(${hot_units} ${alone} PROPERTIES
                                COMPILE_OPTIONS "-O2;-fno-sanitize-address-use-after-scope")
  endif()
  list(APPEND engine_sources ${cold_units} ${hot_units} ${alone})
endif()
add_library(zerodrift STATIC ${engine_sources})
add_library(zerodrift::zerodrift ALIAS zerodrift)
target_compile_features(zerodrift PUBLIC cxx_std_20)
target_include_directories(zerodrift PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(zerodrift PRIVATE $<BUILD_INTERFACE:zerodrift_internals>)

# For code that reaches past the public headers: the engine itself, bindings, tests, benchmarks.
add_library(zerodrift_internals INTERFACE)
target_include_directories(zerodrift_internals INTERFACE src)
target_link_libraries(zerodrift_internals INTERFACE zerodrift_dependencies)

include(cmake/cuda.cmake)
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
if(ZERODRIFT_PYTHON)
  add_subdirectory(src/bindings)
endif()
add_subdirectory(src/comm/mpi)
if(ZERODRIFT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples/cpp EXCLUDE_FROM_ALL)
endif()
if(ZERODRIFT_BENCHMARKS)
  add_subdirectory(bench)
endif()
