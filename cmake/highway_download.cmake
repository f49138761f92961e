# Downloads Highway's source. Unlike FetchContent, it may fail without ending the build.
set(BRAID_OLDEST_HIGHWAY 1.0.3)
set(BRAID_HIGHWAY_URL https://github.com/google/highway/archive/refs/tags/1.3.0.tar.gz CACHE STRING
  "Where the archive of Highway 1.3.0 is")
set(BRAID_HIGHWAY_SHA256 07b3c1ba2c1096878a85a31a5b9b3757427af963b1141ca904db2f9f4afe0bc2)

# How long one download may take.
if(BRAID_HIGHWAY STREQUAL "AUTO")
  set(BRAID_DOWNLOAD_SECONDS 10)
else()
  set(BRAID_DOWNLOAD_SECONDS 300)
endif()

function(braid_download_highway_release archive)
  file(DOWNLOAD ${BRAID_HIGHWAY_URL} ${archive}.part TIMEOUT ${BRAID_DOWNLOAD_SECONDS} STATUS ignored)
  file(SHA256 ${archive}.part hash)
  if(hash STREQUAL BRAID_HIGHWAY_SHA256)
    file(RENAME ${archive}.part ${archive})
  endif()
endfunction()

# The source package of Debian or Ubuntu, from the machine's own mirror and checked by apt against its signatures.
# apt keeps its state beside `archive`, so this needs no privileges and changes nothing on the machine.
function(braid_download_highway_package archive)
  find_program(BRAID_APT_GET apt-get)
  if(NOT BRAID_APT_GET)
    return()
  endif()
  cmake_path(REPLACE_FILENAME archive apt OUTPUT_VARIABLE state)
  file(MAKE_DIRECTORY ${state}/etc ${state}/lists/partial)
  file(GLOB lists /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list.d/ubuntu.sources)
  foreach(list IN LISTS lists)
    file(READ ${list} text)
    string(REGEX REPLACE "(^|\n|Types: )deb([ \n])" "\\1deb-src\\2" text "${text}")
    cmake_path(GET list FILENAME name)
    file(WRITE ${state}/etc/${name} "${text}")
  endforeach()

  file(WRITE ${state}/apt.conf "
    Dir::Etc { SourceList \"${state}/none\"; SourceParts \"${state}/etc\"; };
    Dir::State::Lists \"${state}/lists\";
    Dir::Cache \"${state}\";
    Acquire::Retries 0;
    #clear APT::Update;\n")
  set(quietly WORKING_DIRECTORY ${state} OUTPUT_QUIET ERROR_QUIET TIMEOUT ${BRAID_DOWNLOAD_SECONDS})
  execute_process(COMMAND ${BRAID_APT_GET} -c apt.conf update ${quietly})
  execute_process(COMMAND ${BRAID_APT_GET} -c apt.conf source --download-only --tar-only highway
    RESULT_VARIABLE status ${quietly})
  file(GLOB found ${state}/highway_*.orig.tar.gz)
  if(status EQUAL 0 AND found MATCHES "highway_([0-9.]+)[^/]*$")
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL BRAID_OLDEST_HIGHWAY)
      file(RENAME ${found} ${archive})
    endif()
  endif()
  file(REMOVE_RECURSE ${state})
endfunction()

# Sets `result` to an archive in `directory`, or to nothing. A build tries once, unless BRAID_HIGHWAY is ON.
function(braid_download_highway result directory)
  set(archive ${directory}/highway.tar.gz)
  if(NOT FETCHCONTENT_FULLY_DISCONNECTED AND NOT (EXISTS ${directory} AND BRAID_HIGHWAY STREQUAL "AUTO"))
    if(NOT EXISTS ${archive})
      braid_download_highway_release(${archive})
    endif()
    if(NOT EXISTS ${archive})
      braid_download_highway_package(${archive})
    endif()
  endif()
  if(NOT EXISTS ${archive})
    set(archive "")
  endif()
  set(${result} "${archive}" PARENT_SCOPE)
endfunction()
