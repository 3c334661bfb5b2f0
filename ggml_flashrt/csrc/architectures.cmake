# Sets `out` to the overlay's CUDA architectures, for a host that is compiled for `architectures`.
function(flashrt_architectures out architectures)
    foreach(architecture IN LISTS architectures)
        if(NOT architecture MATCHES "^[0-9]+[af]?(-real|-virtual)?$")
            message(FATAL_ERROR "The FlashRT overlay cannot be built for '${architecture}'; "
                                "name your GPUs, as in -DCMAKE_CUDA_ARCHITECTURES=90.")
        endif()
    endforeach()
    # The kernels need Ampere, and never run on an older GPU.
    list(TRANSFORM architectures REPLACE "^[1-7][0-9](-real|-virtual|)$" "80\\1")
    # PTX also runs on later GPUs. From Hopper on launches overlap, and older PTX lacks the waits that make that safe.
    set(portable ${architectures})
    list(FILTER portable INCLUDE REGEX "^(8[0-9]|90)(-virtual)?$")
    # Warpgroup MMA exists only in Hopper's architecture-specific target.
    list(TRANSFORM architectures REPLACE "^90a?(-real|-virtual)?$" "90a-real")
    if(portable)
        list(APPEND architectures 90-virtual)
    endif()
    list(REMOVE_DUPLICATES architectures)
    set(${out} "${architectures}" PARENT_SCOPE)
endfunction()
