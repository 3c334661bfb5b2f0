// Stands in for CUPTI. A flush reports eight launches of 3 µs for each symbol in PLANT_STOCK or PLANT_FLASHRT.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { CONCURRENT_KERNEL = 10, MEMCPY = 1, MAX_LIMIT_REACHED = 12, LAUNCHES = 8 };

typedef struct {
    int kind;
    uint64_t configuration, start, end, geometry[9];
    const char * name;
} Record;

static void (*request)(Record **, size_t *, size_t *);
static void (*complete)(void *, uint32_t, Record *, size_t, size_t);
static int traced;

int cuptiActivityRegisterCallbacks(void * on_request, void * on_complete) {
    request = on_request;
    complete = on_complete;
    return 0;
}

int cuptiActivityEnable(int kind) {
    traced = kind;
    return 0;
}

int cuptiActivityDisable(int kind) {
    return kind != traced;
}

int cuptiActivityFlushAll(uint32_t flags) {
    const int stock = strcmp(strrchr(getenv("LLAMA_CPP_LIB_PATH"), '/'), "/stock") == 0;
    char * symbols = strdup(getenv(stock ? "PLANT_STOCK" : "PLANT_FLASHRT"));
    Record * records;
    size_t size, most, count = 0;
    request(&records, &size, &most);
    records[count++] = (Record){.kind = MEMCPY};
    for (char * symbol = strtok(symbols, " "); symbol; symbol = strtok(NULL, " ")) {
        for (int launch = 0; launch < LAUNCHES; ++launch) {
            records[count++] = (Record){.kind = traced, .start = 1000, .end = 4000, .name = symbol};
        }
    }
    complete(NULL, 0, records, size, count * sizeof(Record));
    free(symbols);
    return 0;
}

int cuptiActivityGetNextRecord(Record * records, size_t used, Record ** record) {
    *record = *record ? *record + 1 : records;
    return *record < records + used / sizeof(Record) ? 0 : MAX_LIMIT_REACHED;
}
