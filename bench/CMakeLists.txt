file(GLOB benchmark_sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS benchmark_sources)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE zerodrift zerodrift_internals ${CMAKE_DL_LIBS})
endforeach()

# Its FMA loop is written as a multiplication and an addition.
target_compile_options(bench_limits PRIVATE -ffp-contract=fast)

add_library(sgemm_only MODULE peer/sgemm_only.cc)
target_link_libraries(sgemm_only PRIVATE ${CMAKE_DL_LIBS})
