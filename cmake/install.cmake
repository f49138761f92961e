# The C++ library, its headers, and what find_package(braid) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/braid)
configure_file(cmake/braid-config.cmake.in braid-config.cmake @ONLY)
write_basic_package_version_file(braid-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS braid EXPORT braid ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/braid TYPE INCLUDE COMPONENT cpp)
install(EXPORT braid NAMESPACE braid:: FILE braid-targets.cmake DESTINATION ${package_directory} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/braid-config.cmake ${PROJECT_BINARY_DIR}/braid-config-version.cmake
  DESTINATION ${package_directory} COMPONENT cpp)
