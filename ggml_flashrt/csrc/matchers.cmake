# The part of the overlay that needs no CUDA. The overlay and the probe both link it.
include_guard(GLOBAL)

set(FLASHRT_MATCHERS kernels/*/*.cpp lower/*.cpp match/*.cpp reference/*.cpp runtime/table.cpp runtime/fp8_file.cpp
                     runtime/off_list.cpp)
list(TRANSFORM FLASHRT_MATCHERS PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
file(GLOB FLASHRT_MATCHERS CONFIGURE_DEPENDS ${FLASHRT_MATCHERS})
add_library(flashrt-matchers STATIC EXCLUDE_FROM_ALL ${FLASHRT_MATCHERS})
set_target_properties(flashrt-matchers PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(flashrt-matchers PUBLIC cxx_std_17)
target_compile_options(flashrt-matchers PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
target_link_libraries(flashrt-matchers PUBLIC ggml-base)
target_include_directories(flashrt-matchers PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
# ggml-impl.h has the graph's layout and use counts, and the host brings a JSON library.
get_target_property(FLASHRT_GGML_SOURCES ggml-base SOURCE_DIR)
target_include_directories(flashrt-matchers SYSTEM PUBLIC "${FLASHRT_GGML_SOURCES}" "${FLASHRT_GGML_SOURCES}/../../vendor")
