# Adds sources of one language to a target as one translation unit. Most files take less time to compile than the
# standard and CUDA headers that they include. So names in anonymous namespaces must differ within a bundle.
function(braid_bundle target name)
  set(text "")
  foreach(source IN LISTS ARGN)
    string(APPEND text "#include \"${PROJECT_SOURCE_DIR}/${source}\"\n")
  endforeach()
  set(bundle ${PROJECT_BINARY_DIR}/bundles/${name})
  file(CONFIGURE OUTPUT ${bundle} CONTENT "${text}" @ONLY)
  target_sources(${target} PRIVATE ${bundle})
endfunction()
