file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
list(FILTER test_sources EXCLUDE REGEX "/tests/cpp/cuda/")

# With ZERODRIFT_TEST_SUITES set, only the files that hold those suites are built.
set(test_filter "")
foreach(suite IN LISTS ZERODRIFT_TEST_SUITES)
  string(APPEND test_filter "${suite}*:*/${suite}*:")
endforeach()
list(JOIN ZERODRIFT_TEST_SUITES "|" suites)
foreach(source IN LISTS test_sources)
  file(STRINGS ${source} tests REGEX "TEST(_F|_P)?\\((${suites})")
  if(suites AND source MATCHES "_test\\.cc$" AND NOT tests)
    list(REMOVE_ITEM test_sources ${source})
  endif()
endforeach()

add_executable(zerodrift_tests ${test_sources})
target_include_directories(zerodrift_tests PRIVATE .)
target_compile_definitions(zerodrift_tests PRIVATE ZERODRIFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(zerodrift_tests PRIVATE zerodrift zerodrift_internals GTest::gmock_main)

# The tests' own code only waits for the engine's, and optimising it would take most of a build.
list(FILTER test_sources INCLUDE REGEX "_test\\.cc$")
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS -O0)

# Most tests keep one core busy, so each program runs as shards, side by side.
function(add_shards program count)
  foreach(shard RANGE 1 ${count})
    math(EXPR index "${shard} - 1")
    set(environment GTEST_TOTAL_SHARDS=${count} GTEST_SHARD_INDEX=${index})
    if(test_filter)
      list(APPEND environment "GTEST_FILTER=${test_filter}")
    endif()
    add_test(NAME ${program}.${shard} COMMAND ${program})
    set_tests_properties(${program}.${shard} PROPERTIES
                         ENVIRONMENT "${environment}" FAIL_REGULAR_EXPRESSION "Running 0 tests")
  endforeach()
endfunction()
add_shards(zerodrift_tests 4)

# A build of chosen suites is for a sanitizer or an emulator that cannot run the CUDA executor.
if(NOT suites)
  add_subdirectory(cuda)
endif()
