#include "runtime/fp8_file.h"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

namespace flashrt::fp8 {

std::map<std::string, Scales> read_scales(const std::string & path) {
    std::ifstream stream(path);
    if (!stream) {
        throw std::runtime_error("it cannot be opened");
    }
    const nlohmann::json file = nlohmann::json::parse(stream);
    if (file.at("format") != "ggml-flashrt/calibration" || file.at("version") != 1) {
        throw std::runtime_error("it is not a calibration of version 1");
    }
    std::map<std::string, Scales> products;
    for (const auto & [name, input] : file.at("activation_scales").items()) {
        const Scales scales{input, file.at("weight_scales").at(name),
                            std::stoull(file.at("fingerprints").at(name).get<std::string>(), nullptr, 16)};
        if (!(std::isnormal(scales.input) && std::isnormal(scales.weight) && scales.input > 0 && scales.weight > 0)) {
            throw std::runtime_error("a scale of " + name + " is not a positive number");
        }
        products[name] = scales;
    }
    for (const char * list : {"kept_in_16_bits", "not_covered"}) {
        for (const std::string name : file.at(list)) {
            products.erase(name);
        }
    }
    return products;
}

} // namespace flashrt::fp8
