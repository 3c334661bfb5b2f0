#include "runtime/stand_in.h"

#include <dlfcn.h>

#include <cstdio>
#include <filesystem>

#include "core/switches.h"
#include "lower/tuning.h"

namespace flashrt {

[[noreturn]] static void stop(const char * problem) {
    std::fprintf(stderr, "flashrt: error: GGML_FLASHRT_AS %s\n", problem);
    std::_Exit(2);
}

Device device_to_act_as(const Device & device) {
    const int asked = Switches().stand_in;
    const auto other = standing_in(device, asked);
    if (!other || (!asked && switch_on("GGML_FLASHRT_AS"))) {
        stop("takes 80, 89 or 120, and needs a Hopper GPU");
    }
    return *other;
}

void * find_in_twin(const void * own) {
    const int asked = Switches().stand_in;
    Dl_info place;
    if (FLASHRT_IS_TWIN || (asked != 80 && asked != 89) || !dladdr(own, &place)) {
        return nullptr;
    }
    const auto path = std::filesystem::path(place.dli_fname).replace_filename("libggml-flashrt-sm80.so");
    void * library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) {
        stop("below 90 needs a build made with --cmake GGML_FLASHRT_SM80_TWIN=ON");
    }
    return dlsym(library, place.dli_sname);
}

} // namespace flashrt
