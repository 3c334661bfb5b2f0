# Builds the llama.cpp host in FLASHRT_HOST_DIR. A patched host brings in the overlay itself, through
# its GGML_CUDA_FLASHRT option. `ggml-flashrt build` drives this file.
cmake_minimum_required(VERSION 3.24)
project(ggml-flashrt LANGUAGES C CXX)

set(FLASHRT_HOST_DIR "" CACHE PATH "The unpacked llama.cpp tree")
if(NOT EXISTS "${FLASHRT_HOST_DIR}/ggml/CMakeLists.txt")
    message(FATAL_ERROR "Set FLASHRT_HOST_DIR to a llama.cpp tree, or run `ggml-flashrt build`.")
endif()

# Stock and patched builds take the same flags from here.
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
foreach(part IN ITEMS COMMON TESTS TOOLS SERVER)
    set(LLAMA_BUILD_${part} ON CACHE BOOL "")
endforeach()
set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "")
set(GGML_NATIVE OFF CACHE BOOL "")
set(GGML_RPC ON CACHE BOOL "")
option(GGML_FLASHRT_SM80_TWIN "Also compile the forms of the kernels for Ampere and Ada for Hopper, to test them" OFF)
# libcuda belongs to the driver, which a build machine may lack.
string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--allow-shlib-undefined")

add_subdirectory("${FLASHRT_HOST_DIR}" host)
add_subdirectory(ggml_flashrt/csrc/probe probe)
add_subdirectory(ggml_flashrt/policy/native policy)

# -march=native reads the same on every CPU, so ninja and ccache would keep the objects of another one.
if(FLASHRT_CPU AND TARGET ggml-cpu)
    target_compile_definitions(ggml-cpu PRIVATE "FLASHRT_CPU=${FLASHRT_CPU}")
endif()

# Without optimization, most of libllama's time goes to reading the same headers.
if(FLASHRT_PRECOMPILE)
    foreach(header IN ITEMS llama-model.h llama-graph.h llama-kv-cache.h llama-context.h)
        target_precompile_headers(llama PRIVATE "${FLASHRT_HOST_DIR}/src/${header}")
    endforeach()
endif()

# These programs print through a thread that they do not wait for, so a busy machine would lose their last lines.
file(CONFIGURE OUTPUT drain_log.cpp CONTENT [[
#include "log.h"
__attribute__((destructor)) static void drain_log() { common_log_pause(common_log_main()); }
]])
foreach(program IN ITEMS llama-batched-bench llama-imatrix llama-perplexity)
    target_sources(${program} PRIVATE "${CMAKE_BINARY_DIR}/drain_log.cpp")
endforeach()

# A CPU build serves the checks and is never timed, so what lies around llama and ggml is compiled the quick way.
if(NOT GGML_CUDA)
    foreach(target IN ITEMS cpp-httplib llama-common llama-server-impl mtmd server-context test-backend-ops)
        if(TARGET ${target})
            target_compile_options(${target} PRIVATE -O1)
        endif()
    endforeach()
endif()
