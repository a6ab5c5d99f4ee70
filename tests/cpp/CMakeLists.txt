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

add_test(NAME zerodrift_tests COMMAND zerodrift_tests)
set_tests_properties(zerodrift_tests PROPERTIES FAIL_REGULAR_EXPRESSION "Running 0 tests")
if(test_filter)
  set_tests_properties(zerodrift_tests PROPERTIES ENVIRONMENT "GTEST_FILTER=${test_filter}")
endif()

# A build of chosen suites is for a sanitizer or an emulator that cannot run the CUDA executor.
if(NOT suites)
  add_subdirectory(cuda)
endif()
