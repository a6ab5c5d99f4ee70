# Replaces a list of the engine's sources with one file per folder that includes them. Most of a
# file's compile time goes on the same headers and templates as its neighbours', so this suits
# builds that start from nothing. CMake's own UNITY_BUILD writes absolute paths, which would keep
# clones from sharing ccache's results.
function(merge_sources_by_folder list_name)
  set(merged "")
  foreach(source IN LISTS ${list_name})
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}/src" OUTPUT_VARIABLE path)
    string(REGEX MATCH "^[^/]+" folder "${path}")
    if(path MATCHES "^kernels/cpu/targets")
      list(APPEND merged "${source}") # Highway includes this file again for each instruction set.
    elseif(path MATCHES "^kernels/cuda/not_built")
      list(APPEND merged "${source}") # The CUDA kernels take its place, so it must stand alone.
    else()
      list(APPEND folders ${folder})
      string(APPEND includes_${folder} "#include \"${path}\"\n")
    endif()
  endforeach()

  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    set(unit "${PROJECT_BINARY_DIR}/unity/${folder}.cc")
    file(CONFIGURE OUTPUT "${unit}" CONTENT "${includes_${folder}}")
    list(APPEND merged "${unit}")
  endforeach()
  set(${list_name} ${merged} PARENT_SCOPE)
endfunction()
