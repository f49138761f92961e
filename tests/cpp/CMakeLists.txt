find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(braid_tests attention_test.cpp core_test.cpp dq_semaphore_test.cpp element_test.cpp plan_test.cpp
  sparse_test.cpp split_kv_test.cpp)
target_link_libraries(braid_tests PRIVATE braid::braid braid_internal GTest::gtest_main)
if(TARGET braid_small)
  target_sources(braid_tests PRIVATE gpu_test.cpp)
  target_link_libraries(braid_tests PRIVATE CUDA::cudart_static)
endif()

add_test(NAME Build.ChoosesArchitectures COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures_test.cmake)

# The example, as a project of its own, against an installed Braid.
if(NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  add_test(NAME Build.Installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp --prefix ${prefix})
  add_test(NAME Build.ExampleUsesTheInstalledLibrary COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/example
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
      "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}" -DCUDAToolkit_ROOT=${CUDAToolkit_LIBRARY_ROOT}
    --test-command joint_attention)
  set_tests_properties(Build.Installs PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(Build.ExampleUsesTheInstalledLibrary PROPERTIES FIXTURES_REQUIRED installed)

  # Never built here; this tells the linter how it is compiled.
  add_library(braid_example OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/joint_attention.cpp)
  target_link_libraries(braid_example PRIVATE braid_internal)
endif()

include(GoogleTest)
gtest_discover_tests(braid_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
