file(GLOB benchmark_sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS benchmark_sources)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE zerodrift zerodrift_internals ${CMAKE_DL_LIBS})
endforeach()

# For fma_loop.h.
target_compile_options(bench_limits PRIVATE -ffp-contract=fast)
target_compile_options(bench_fma_rate PRIVATE -ffp-contract=fast)

add_library(sgemm_only MODULE peer/sgemm_only.cc)
target_link_libraries(sgemm_only PRIVATE ${CMAKE_DL_LIBS})
