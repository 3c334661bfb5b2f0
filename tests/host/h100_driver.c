// Stands in for NVIDIA's driver and its management library, and describes one H100.
#include <string.h>

int nvmlInit_v2(void) {
    return 0;
}

int nvmlShutdown(void) {
    return 0;
}

int nvmlSystemGetDriverVersion(char * version, unsigned size) {
    strncpy(version, "580.1.02", size);
    return 0;
}

int cuInit(unsigned flags) {
    return 0;
}

int cuDriverGetVersion(int * version) {
    *version = 13000;
    return 0;
}

int cuDeviceGetCount(int * count) {
    *count = 1;
    return 0;
}

int cuDeviceGet(int * device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetAttribute(int * value, int key, int device) {
    *value = key == 75 ? 9 : key == 36 ? 2619000 : key == 37 ? 5120 : key == 16 ? 132 : key == 97 ? 232448 : 0;
    return 0;
}
