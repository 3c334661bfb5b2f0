# libflashrt-policy: Pi0.5 on plain ggml. The one library runs on stock's ggml and on the patched one.
add_library(flashrt-policy SHARED EXCLUDE_FROM_ALL graph.cpp model.cpp policy.cpp program.cpp)
set_target_properties(flashrt-policy PROPERTIES CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
target_compile_features(flashrt-policy PRIVATE cxx_std_17)
target_link_libraries(flashrt-policy PRIVATE ggml)
