# The package that find_package(zerodrift) finds: the static library and its public headers.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

target_link_libraries(zerodrift PRIVATE $<INSTALL_INTERFACE:Threads::Threads> ${CMAKE_DL_LIBS})
if(zerodrift_links_fmt)
  target_link_libraries(zerodrift PRIVATE $<INSTALL_INTERFACE:fmt::fmt>)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/zerodrift)
configure_file(cmake/zerodrift-config.cmake.in zerodrift-config.cmake @ONLY)
write_basic_package_version_file(zerodrift-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS zerodrift EXPORT zerodrift-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/zerodrift TYPE INCLUDE)
install(EXPORT zerodrift-targets NAMESPACE zerodrift:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/zerodrift-config.cmake
              ${PROJECT_BINARY_DIR}/zerodrift-config-version.cmake DESTINATION ${package_folder})
