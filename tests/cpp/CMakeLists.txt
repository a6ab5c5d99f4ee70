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

set(support_sources ${test_sources})
list(FILTER support_sources EXCLUDE REGEX "_test\\.cc$")
list(FILTER test_sources INCLUDE REGEX "_test\\.cc$")
if(ZERODRIFT_UNITY)
  merge_sources(support_sources support_units ${CMAKE_CURRENT_SOURCE_DIR} "/op_[a-z]+\\.cc$" op_cases)
  merge_sources(support_sources support_units ${CMAKE_CURRENT_SOURCE_DIR} "." support)
  merge_folders(test_sources test_units ${CMAKE_CURRENT_SOURCE_DIR}
                "base|tensor|kernels|io|ops|reward" "model|sequence|plan" "learn|generate"
                "policy|sources|executor" "train|api" "episodes|serve")
endif()

# Rigs, tiny models and the op table, which the CUDA tests use too. The linker sends the engine's
# calls of world() and resident_memory() to the stand-ins in support/stand_ins.cc.
add_library(zerodrift_test_support OBJECT ${support_sources} ${support_units})
target_include_directories(zerodrift_test_support PUBLIC .)
target_compile_definitions(zerodrift_test_support PUBLIC ZERODRIFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(zerodrift_test_support PUBLIC zerodrift zerodrift_internals GTest::gmock_main)
target_link_options(zerodrift_test_support INTERFACE
                    LINKER:--wrap=_ZN9zerodrift5worldEv,--wrap=_ZN9zerodrift15resident_memoryEv)

# The tests' own code only waits for the engine's, and optimising it would take most of a build.
target_compile_options(zerodrift_test_support PRIVATE -O0)
add_executable(zerodrift_tests ${test_sources} ${test_units})
target_compile_options(zerodrift_tests PRIVATE -O0)
target_link_libraries(zerodrift_tests PRIVATE zerodrift_test_support)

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
