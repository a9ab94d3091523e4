cmake_minimum_required(VERSION 3.18)
project(strata LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)

function(strata_library name)
  cmake_parse_arguments(LIBRARY "" "" "SOURCES;FLAGS" ${ARGN})
  add_library(strata_${name} MODULE ${LIBRARY_SOURCES})
  target_include_directories(strata_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  # The arithmetic contract names every FMA, so the compiler must add none.
  target_compile_options(strata_${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${LIBRARY_FLAGS})
  target_link_libraries(strata_${name} PRIVATE Threads::Threads)
  install(TARGETS strata_${name} LIBRARY DESTINATION strata/kernels)
endfunction()

file(GLOB cpu_sources CONFIGURE_DEPENDS kernels/cpu/*.cpp)
file(GLOB host_sources CONFIGURE_DEPENDS kernels/*/*.cpp)
list(REMOVE_ITEM host_sources ${cpu_sources})

# One library per instruction set, so that the linker cannot mix one's inline functions into another.
strata_library(host SOURCES ${host_sources})
strata_library(portable SOURCES ${cpu_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  strata_library(avx2 SOURCES ${cpu_sources} FLAGS ${avx2})
  strata_library(avx512 SOURCES ${cpu_sources} FLAGS ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
endif()
