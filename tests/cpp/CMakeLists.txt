file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
add_executable(zerodrift_tests ${test_sources})
target_include_directories(zerodrift_tests PRIVATE .)
target_compile_definitions(zerodrift_tests PRIVATE ZERODRIFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(zerodrift_tests PRIVATE zerodrift zerodrift_internals GTest::gmock_main)

# The tests' own code only waits for the engine's, and optimising it would take most of a build.
list(FILTER test_sources INCLUDE REGEX "_test\\.cc$")
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS -O0)

add_test(NAME zerodrift_tests COMMAND zerodrift_tests)
