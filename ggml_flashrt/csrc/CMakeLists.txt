# The overlay, libggml-flashrt. A patched host adds this folder when GGML_CUDA_FLASHRT names it.
if(NOT BUILD_SHARED_LIBS)
    message(FATAL_ERROR "The FlashRT overlay is a shared library; configure with -DBUILD_SHARED_LIBS=ON.")
endif()
include(architectures.cmake)
include(matchers.cmake)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp kernels/*/*.cu runtime/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(table|fp8_file|off_list).cpp$") # the matchers have these
file(GLOB formats CONFIGURE_DEPENDS kernels/formats/*.h)
list(FILTER formats EXCLUDE REGEX "/(interface|list).h$")
foreach(header IN LISTS formats)
    get_filename_component(format "${header}" NAME_WE)
    configure_file(kernels/matmul/format.cu.in matmul_${format}.cu @ONLY)
    list(PREPEND sources "${CMAKE_CURRENT_BINARY_DIR}/matmul_${format}.cu")
endforeach()

function(flashrt_add_overlay name architectures is_twin)
    add_library(${name} SHARED ${sources})
    set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden CUDA_STANDARD 17
                                             CUDA_RUNTIME_LIBRARY Shared CUDA_ARCHITECTURES "${architectures}")
    target_compile_definitions(${name} PRIVATE "FLASHRT_SM90A=$<BOOL:$<FILTER:${architectures},INCLUDE,^90a>>"
                                               FLASHRT_IS_TWIN=${is_twin})
    # Stock's bits need stock's approximations, and no FMA but those that the source spells out.
    target_compile_options(${name} PRIVATE
                           "$<$<COMPILE_LANGUAGE:CUDA>:-use_fast_math;-fmad=false;-expt-relaxed-constexpr>")
    target_link_libraries(${name} PRIVATE flashrt-matchers CUDA::cudart ${CMAKE_DL_LIBS})
    install(TARGETS ${name} LIBRARY)
endfunction()

flashrt_architectures(architectures "${CMAKE_CUDA_ARCHITECTURES}")
flashrt_add_overlay(ggml-flashrt "${architectures}" 0)
if(GGML_FLASHRT_SM80_TWIN)
    flashrt_add_overlay(ggml-flashrt-sm80 OFF 1)
    target_compile_options(ggml-flashrt-sm80 PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_80,code=sm_90>")
    add_dependencies(ggml-flashrt ggml-flashrt-sm80)
endif()
