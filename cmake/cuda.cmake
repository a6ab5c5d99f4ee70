# The `cuda` device. Without ZERODRIFT_CUDA, not_built.cc takes the place of its sources.

option(ZERODRIFT_CUDA "Build the CUDA kernels" OFF)
if(NOT ZERODRIFT_CUDA)
  return()
endif()

set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "nvcc flags of a release build")
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION) # CMake knows it from 3.25.2 on
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS src/kernels/cuda/*.cu)
target_sources(zerodrift PRIVATE ${cuda_sources})
set_source_files_properties(src/kernels/cuda/not_built.cc PROPERTIES HEADER_FILE_ONLY ON)
set_target_properties(zerodrift PROPERTIES
  CUDA_STANDARD 20
  CUDA_ARCHITECTURES OFF
  CUDA_VISIBILITY_PRESET hidden
  CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")

set(cuda_options
    # The arithmetic contract: nothing is fused, flushed or approximated.
    --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
    # Kernels call constexpr functions, ours and the standard library's.
    --expt-relaxed-constexpr
    # fmt 9 takes nvcc for a compiler without constexpr, and then fails to compile as C++20.
    -DFMT_USE_CONSTEXPR=1
    # It also has overloads for long double, which no kernel calls.
    -diag-suppress=20208)
# One PTX serves all three architectures, and ships for the drivers of later ones to compile.
foreach(code sm_80 sm_89 sm_90 compute_80)
  list(APPEND cuda_options -gencode=arch=compute_80,code=${code})
endforeach()
set_source_files_properties(${cuda_sources} PROPERTIES COMPILE_OPTIONS "${cuda_options}")

# The static runtime looks for the driver only when it is first called.
get_target_property(cuda_runtime CUDA::cudart_static IMPORTED_LOCATION)
target_link_libraries(zerodrift PRIVATE ${cuda_runtime} rt ${CMAKE_DL_LIBS})

if(ZERODRIFT_BENCHMARKS)
  add_executable(bench_cuda bench/cuda/main.cc ${standalone_sources})
  target_link_libraries(bench_cuda PRIVATE zerodrift zerodrift_internals)
endif()
