# Each library comes from the system if it is there, and otherwise from a pinned release. All but
# fmt and GoogleTest are used as headers alone, so that nothing built here needs them at run time.
# This file fills zerodrift_dependencies, and sets zerodrift_links_fmt if fmt's library is used.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW) # Unpacked files get the present time, so a new pin rebuilds.
endif()

find_package(Threads REQUIRED)
add_library(zerodrift_dependencies INTERFACE)
target_link_libraries(zerodrift_dependencies INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

function(fetch name repository tag)
  message(STATUS "Fetching ${repository} ${tag}")
  FetchContent_Declare(${name} URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
                       ${ARGN})
  FetchContent_MakeAvailable(${name})
  set(fetched "${${name}_SOURCE_DIR}" PARENT_SCOPE)
endfunction()

function(use_headers)
  target_include_directories(zerodrift_dependencies SYSTEM INTERFACE ${ARGN})
endfunction()

function(use_headers_of target)
  use_headers($<TARGET_PROPERTY:${target},INTERFACE_INCLUDE_DIRECTORIES>)
endfunction()

function(fetch_headers name repository tag folder)
  # A SOURCE_SUBDIR that does not exist keeps the library's own build out of ours.
  fetch(${name} ${repository} ${tag} SOURCE_SUBDIR headers-only)
  use_headers("${fetched}/${folder}")
endfunction()

find_package(hwy 1.0.3 CONFIG QUIET)
if(hwy_FOUND)
  use_headers_of(hwy::hwy)
else()
  fetch_headers(highway google/highway 1.0.3 .)
endif()

# Linking fmt spares most files the time to compile it, but a wheel and the GPU kit must stand
# alone.
find_package(fmt 9 CONFIG QUIET)
if(fmt_FOUND AND NOT SKBUILD AND NOT ZERODRIFT_STANDALONE AND NOT CMAKE_CROSSCOMPILING)
  target_link_libraries(zerodrift_dependencies INTERFACE fmt::fmt)
  set(zerodrift_links_fmt ON)
else()
  target_compile_definitions(zerodrift_dependencies INTERFACE FMT_HEADER_ONLY)
  if(fmt_FOUND)
    use_headers_of(fmt::fmt)
  else()
    fetch_headers(fmt fmtlib/fmt 9.1.0 include)
  endif()
endif()

find_package(nlohmann_json 3.10 CONFIG QUIET)
if(nlohmann_json_FOUND)
  use_headers_of(nlohmann_json::nlohmann_json)
else()
  fetch_headers(json nlohmann/json v3.11.2 include)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(XXHASH_INCLUDE_DIR)
  use_headers("${XXHASH_INCLUDE_DIR}")
else()
  fetch_headers(xxhash Cyan4973/xxHash v0.8.1 .)
endif()

find_path(RANDOM123_INCLUDE_DIR Random123/philox.h)
if(RANDOM123_INCLUDE_DIR)
  use_headers("${RANDOM123_INCLUDE_DIR}")
else()
  fetch_headers(random123 DEShawResearch/random123 v1.14.0 include)
endif()

find_path(BOOST_MULTIPRECISION_INCLUDE_DIR boost/multiprecision/cpp_int.hpp)
if(BOOST_MULTIPRECISION_INCLUDE_DIR)
  use_headers("${BOOST_MULTIPRECISION_INCLUDE_DIR}")
else()
  fetch_headers(boost_config boostorg/config boost-1.86.0 include)
  fetch_headers(boost_multiprecision boostorg/multiprecision boost-1.86.0 include)
  target_compile_definitions(zerodrift_dependencies INTERFACE BOOST_MP_STANDALONE)
endif()

if(ZERODRIFT_TESTS)
  find_package(GTest 1.11 CONFIG QUIET)
  if(NOT TARGET GTest::gmock_main)
    set(INSTALL_GTEST OFF CACHE BOOL "")
    fetch(googletest google/googletest release-1.12.1)
  endif()
endif()
