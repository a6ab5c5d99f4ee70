find_package(GTest REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
add_executable(zerodrift_tests ${test_sources})
target_include_directories(zerodrift_tests PRIVATE .)
target_compile_definitions(zerodrift_tests PRIVATE ZERODRIFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(zerodrift_tests PRIVATE zerodrift zerodrift_internals GTest::gmock_main)
add_test(NAME zerodrift_tests COMMAND zerodrift_tests)
