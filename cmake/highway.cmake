# Highway, for the CPU kernels. It is linked statically, so that nothing needs libhwy at run time.
include(${CMAKE_CURRENT_LIST_DIR}/highway_download.cmake)

# Sets `version` if a static library is installed.
function(braid_link_installed_highway version)
  find_package(hwy ${BRAID_OLDEST_HIGHWAY} CONFIG QUIET)
  if(TARGET hwy::hwy)
    get_target_property(type hwy::hwy TYPE)
    if(type STREQUAL "STATIC_LIBRARY")
      target_link_libraries(braid PRIVATE hwy::hwy)
      set(${version} ${hwy_VERSION} PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Sets `version` if the source is at hand or can be downloaded.
function(braid_compile_highway version)
  if(NOT FETCHCONTENT_SOURCE_DIR_HIGHWAY)
    braid_download_highway(archive ${PROJECT_BINARY_DIR}/highway)
    if(NOT archive)
      return()
    endif()
  endif()
  include(FetchContent)
  # Its own project is not added: Braid needs only the headers, and the code that detects the processor.
  FetchContent_Declare(highway URL "${archive}" DOWNLOAD_EXTRACT_TIMESTAMP OFF SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(highway)
  set(root ${highway_SOURCE_DIR})
  file(GLOB sources ${root}/hwy/abort.cc ${root}/hwy/per_target.cc ${root}/hwy/targets.cc)
  add_library(braid_highway OBJECT ${sources})
  target_include_directories(braid_highway SYSTEM PUBLIC ${root})
  # The namespace is renamed, so that a program can link Braid beside a Highway of its own.
  target_compile_definitions(braid_highway PUBLIC HWY_STATIC_DEFINE hwy=braid_hwy)
  target_link_libraries(braid PRIVATE $<BUILD_INTERFACE:braid_highway>)
  target_sources(braid PRIVATE $<TARGET_OBJECTS:braid_highway>)

  file(STRINGS ${root}/CMakeLists.txt project REGEX "^project\\(hwy VERSION")
  string(REGEX MATCH "[0-9]+\\.[0-9.]+" found "${project}")
  set(${version} ${found} PARENT_SCOPE)
endfunction()

set(highway_version "")
set(BRAID_LINKS_HIGHWAY OFF)
if(BRAID_HIGHWAY AND NOT FETCHCONTENT_SOURCE_DIR_HIGHWAY)
  braid_link_installed_highway(highway_version)
endif()
if(highway_version)
  set(BRAID_LINKS_HIGHWAY ON)
elseif(BRAID_HIGHWAY)
  braid_compile_highway(highway_version)
endif()

if(highway_version)
  target_compile_definitions(braid PRIVATE BRAID_HIGHWAY="${highway_version}")
  message(STATUS "Braid: building the CPU kernels on Highway ${highway_version}")
elseif(BRAID_HIGHWAY AND NOT BRAID_HIGHWAY STREQUAL "AUTO")
  message(FATAL_ERROR "BRAID_HIGHWAY is on, but Highway is not installed as a static library, and could not be "
    "downloaded. Set FETCHCONTENT_SOURCE_DIR_HIGHWAY to its source.")
else()
  message(STATUS "Braid: building without Highway (BRAID_HIGHWAY is off, or it is neither installed nor "
    "downloadable), so the CPU kernels are several times slower")
endif()
