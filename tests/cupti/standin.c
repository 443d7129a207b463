// A stand-in for libcupti, for machines with no GPU. It fills NVIDIA's real structs (the build names
// the newest of each), and leaves names and the walk over a buffer to the real library. It aborts at
// any call that would harm a real job.
#include <assert.h>
#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *buffer, enabled[CUPTI_ACTIVITY_KIND_COUNT];
static size_t capacity, used, dropped;
static int holds_incomplete, system_thread_ids;
static pid_t user;
static CUpti_CallbackFunc subscriber;
static CUpti_TimestampCallbackFunc clock_in_use;
static uint8_t called_back[CUPTI_CB_DOMAIN_RESOURCE + 1][2048];
static int sharers;

static void use(void) { assert((user = user ?: getpid()) == getpid()); }

static int is_mode(const char *mode) { return getenv("STANDIN_MODE") && !strcmp(getenv("STANDIN_MODE"), mode); }

static void *real(const char *name) {
    static void *library;
    if (!library) library = dlopen(REAL_CUPTI, RTLD_NOW | RTLD_DEEPBIND);
    assert(library);
    return dlsym(library, name);
}
#define REAL(name) ((__typeof__(&name))real(#name))

CUptiResult cuptiGetVersion(uint32_t *version) {
    *version = is_mode("future") ? 140000 : CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    return REAL(cuptiGetResultString)(result, text);
}
CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    return REAL(cuptiGetCallbackName)(domain, id, name);
}
CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t size, CUpti_Activity **record) {
#ifdef OWN_WALK
    static const size_t sizes[] = {
        [CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL] = sizeof(KERNEL), [CUPTI_ACTIVITY_KIND_MEMCPY] = sizeof(MEMCPY),
        [CUPTI_ACTIVITY_KIND_MEMSET] = sizeof(MEMSET),            [CUPTI_ACTIVITY_KIND_MEMCPY2] = sizeof(PEER),
        [CUPTI_ACTIVITY_KIND_DRIVER] = sizeof(CUpti_ActivityAPI), [CUPTI_ACTIVITY_KIND_DEVICE] = sizeof(DEVICE),
        [CUPTI_ACTIVITY_KIND_RUNTIME] = sizeof(CUpti_ActivityAPI),
        [CUPTI_ACTIVITY_KIND_GRAPH_TRACE] = sizeof(GRAPH),
    };
    uint8_t *next = *record ? (uint8_t *)*record + sizes[(*record)->kind] : records;
    *record = (CUpti_Activity *)next;
    return next < records + size ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
#else
    if (is_mode("bad buffer")) return CUPTI_ERROR_INVALID_KIND;
    return REAL(cuptiActivityGetNextRecord)(records, size, record);
#endif
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
    if (is_mode("taken") || subscriber || sharers) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    use();
    subscriber = callback, *handle = (CUpti_SubscriberHandle)callback;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    if (sharers) sharers--;
    if (handle == (void *)subscriber) subscriber = NULL, memset(called_back, 0, sizeof called_back);
    return CUPTI_SUCCESS;
}
CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, uint32_t id) {
    assert(handle == (void *)subscriber);
    called_back[domain][id] = on;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
    assert(!is_mode("taken") && !sharers && !memchr(enabled, 1, sizeof enabled));
    system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed) {
    use();
    // A buffer would go back to the wrong owner.
    assert(!is_mode("taken") && !sharers && !buffer);
    request = requested, complete = completed;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    assert(request && kind != CUPTI_ACTIVITY_KIND_KERNEL);
    if (is_mode("no fills") && kind == CUPTI_ACTIVITY_KIND_MEMSET) return CUPTI_ERROR_NOT_COMPATIBLE;
    enabled[kind] = 1;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled[kind] = 0; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    *count = __atomic_exchange_n(&dropped, 0, __ATOMIC_RELAXED);
    return CUPTI_SUCCESS;
}
CUptiResult cuptiFinalize(void) { abort(); }
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc callback) {
    // Only the other profiler may be the first to replace the clock.
    assert(clock_in_use || callback() == 12345);
    clock_in_use = callback;
    return CUPTI_SUCCESS;
}

#ifdef OWN_WALK
// Several subscribers. Only the one that has registered for buffers gets records.
static CUpti_BuffersCallbackCompleteFunc_v2 complete_shared;

static void completed_shared(CUcontext context, uint32_t stream, uint8_t *records, size_t size, size_t used) {
    complete_shared(records, size, used, NULL);
}
CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data,
                              CUpti_SubscriberParams *wish) {
    assert(wish->structSize == CUpti_SubscriberParams_STRUCT_SIZE && wish->allowMultipleSubscribers);
    if (is_mode("taken") || (subscriber && !sharers)) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    use();
    sharers++, *handle = (CUpti_SubscriberHandle)callback;
    if (wish->subscriberName) subscriber = callback;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterCallbacks_v2(CUpti_SubscriberHandle handle, CUpti_BuffersCallbackRequestFunc_v2 requested,
                                              CUpti_BuffersCallbackCompleteFunc_v2 completed) {
    request = (void *)requested, complete = completed_shared, complete_shared = completed;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivitySetAttribute_v2(CUpti_SubscriberHandle handle, CUpti_ActivityAttribute attribute, size_t *size,
                                         void *value) {
    assert(attribute == CUPTI_ACTIVITY_ATTR_THREAD_ID_TYPE && *size == sizeof(CUpti_ActivityThreadIdType));
    system_thread_ids = *(CUpti_ActivityThreadIdType *)value == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable_v2(CUpti_SubscriberHandle handle, CUpti_ActivityKind kind, CUpti_ActivityConfig *config) {
    enabled[kind] |= handle == (void *)subscriber;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable_v2(CUpti_SubscriberHandle handle, CUpti_ActivityKind kind, CUpti_ActivityConfig *config) {
    enabled[kind] &= handle != (void *)subscriber;
    return CUPTI_SUCCESS;
}
#endif

static void hand_over(void) {
    if (buffer) complete(NULL, 0, buffer, capacity, used);
    buffer = NULL, used = 0, holds_incomplete = 0;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    use();
    int forced = flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
    while (forced && is_mode("hanging flush")) pause();
    pthread_mutex_lock(&lock);
    if (forced || !holds_incomplete) hand_over();
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

void standin_print_kinds(void) {
    for (int kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++)
        if (enabled[kind]) dprintf(1, "%d ", kind);
}

// Each record starts out as junk, so that a field read from the wrong place shows.
#define RECORD(type, record_kind)           \
    type record;                            \
    memset(&record, 0x5a, sizeof record);   \
    record.kind = record_kind

static void add(const void *record, size_t size, int incomplete) {
    if (!enabled[((const CUpti_Activity *)record)->kind]) return;
    pthread_mutex_lock(&lock);
    if (used + size > capacity) hand_over();
    if (!buffer) {
        size_t max_records;
        request(&buffer, &capacity, &max_records);
        assert(buffer && (uintptr_t)buffer % 8 == 0 && capacity >= 1 << 20 && !max_records);
    }
    memcpy(buffer + used, record, size);
    used += size, holds_incomplete |= incomplete;
    pthread_mutex_unlock(&lock);
}

// What follows is for the tests to call.

void standin_hand_over(void) {
    pthread_mutex_lock(&lock);
    hand_over();
    pthread_mutex_unlock(&lock);
}

void standin_drop(uint64_t count) { __atomic_fetch_add(&dropped, count, __ATOMIC_RELAXED); }

void standin_complete_foreign_buffer(void) { complete(NULL, 0, (uint8_t *)8, 1 << 20, 4096); }

void standin_device(uint64_t id, uint64_t visible) {
    RECORD(DEVICE, CUPTI_ACTIVITY_KIND_DEVICE);
    record.id = id, record.isCudaVisible = visible, record.isMigEnabled = 0, record.name = "Stand-in H100";
    record.globalMemorySize = 80ull << 30, record.numMultiprocessors = 132;
    record.computeCapabilityMajor = 9, record.computeCapabilityMinor = 0;
    for (int at = 0; at < 16; at++) record.uuid.bytes[at] = 0xa0 + at;
    add(&record, sizeof record, 0);
}

#define WORK()                                                                    \
    record.correlationId = correlation, record.start = start, record.end = end; \
    record.deviceId = 1, record.streamId = 7, record.graphId = 0

void standin_kernel(const char *name, uint64_t correlation, uint64_t start, uint64_t end, uint64_t graph) {
    RECORD(KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    WORK();
    static char *last;
    if (!last || strcmp(last, name)) last = strdup(name);
    record.name = last, record.graphId = graph, record.registersPerThread = 40;
    record.gridX = 2, record.gridY = 3, record.gridZ = 4, record.blockX = 128, record.blockY = 5, record.blockZ = 6;
    record.staticSharedMemory = 1000, record.dynamicSharedMemory = 24;
    add(&record, sizeof record, start && !end);
}

void standin_copies(uint64_t correlation, uint64_t start, uint64_t end) {
    CUpti_ActivityMemcpyKind kinds[] = {CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH,
                                        CUPTI_ACTIVITY_MEMCPY_KIND_DTOD, CUPTI_ACTIVITY_MEMCPY_KIND_HTOH};
    for (int at = 0; at < 4; at++) {
        RECORD(MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY);
        WORK();
        record.copyKind = kinds[at], record.bytes = (5ull << 30) + at;
        add(&record, sizeof record, 0);
    }
    {
        RECORD(MEMSET, CUPTI_ACTIVITY_KIND_MEMSET);
        WORK();
        record.bytes = 64;
        add(&record, sizeof record, 0);
    }
    RECORD(PEER, CUPTI_ACTIVITY_KIND_MEMCPY2);
    WORK();
    record.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP, record.bytes = 128;
    record.srcDeviceId = 1, record.dstDeviceId = 3;
    add(&record, sizeof record, 0);
}

#define RUNTIME(name) {#name, CUPTI_ACTIVITY_KIND_RUNTIME, CUPTI_RUNTIME_TRACE_CBID_##name}
#define DRIVER(name) {#name, CUPTI_ACTIVITY_KIND_DRIVER, CUPTI_DRIVER_TRACE_CBID_##name}

static const struct {
    const char *name;
    CUpti_ActivityKind kind;
    CUpti_CallbackId id;
} functions[] = {
    RUNTIME(cudaLaunchKernel_v7000), RUNTIME(cudaGraphLaunch_v10000), RUNTIME(cudaMemcpyAsync_ptsz_v7000),
    RUNTIME(cudaMalloc_v3020),       RUNTIME(cudaEventQuery_v3020),   DRIVER(cuLaunchKernel),
    DRIVER(cuLaunchKernelEx),        DRIVER(cuGraphLaunch),           DRIVER(cuMemAlloc_v2),
};

static size_t place_of(const char *name) {
    size_t at = 0;
    while (strncmp(functions[at].name, name, strlen(name))) assert(++at < sizeof functions / sizeof *functions);
    return at;
}

void standin_call(const char *name, uint64_t correlation, uint64_t start, uint64_t end, uint64_t result) {
    size_t at = place_of(name);
    RECORD(CUpti_ActivityAPI, functions[at].kind);
    record.cbid = functions[at].id, record.correlationId = correlation, record.returnValue = result;
    record.start = start, record.end = end;
    record.threadId = system_thread_ids ? syscall(SYS_gettid) : (long)pthread_self();
    add(&record, sizeof record, 0);
}

// Launches `count` kernels, a hundred a millisecond.
void standin_burst(uint64_t count, uint64_t start) {
    for (uint64_t at = 1; at <= count; at++, start += 10) {
        standin_call("cudaLaunchKernel", at, start, start + 5, 0);
        standin_kernel("burst", at, start + 6, start + 9, 0);
        if (at % 100 == 0) usleep(1000);
    }
}

uint64_t standin_kernel_ns = 400;

// From the stand-in driver: a call, made by the runtime, and the kernel that it runs. A graph has two.
void standin_driver_call(const char *name, const char *kernel) {
    static uint32_t correlation;
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    uint64_t now = clock_in_use ? clock_in_use() : time.tv_sec * 1000000000ull + time.tv_nsec;
    CUpti_CallbackId id = functions[place_of(name)].id;
    int is_graph = id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, never_ends = kernel && !strcmp(kernel, "never_ends");
    CUpti_CallbackData data = {.correlationId = ++correlation};
    if (called_back[CUPTI_CB_DOMAIN_DRIVER_API][id]) subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
    standin_call(name, correlation, now, now + 10, 0);
    standin_call(is_graph ? "cudaGraphLaunch" : strstr(name, "Launch") ? "cudaLaunchKernel" : "cudaMalloc", correlation, now, now + 20, 0);
    if (is_graph && enabled[CUPTI_ACTIVITY_KIND_GRAPH_TRACE]) {
        RECORD(GRAPH, CUPTI_ACTIVITY_KIND_GRAPH_TRACE);
        record.correlationId = correlation, record.start = now, record.end = now + 900;
        record.deviceId = 1, record.streamId = 7, record.graphId = 9;
        return add(&record, sizeof record, 0);
    }
    for (int node = 0; kernel && node <= is_graph; node++)
        standin_kernel(kernel, correlation, now, never_ends ? 0 : now + standin_kernel_ns, is_graph * 9);
}

// With no cubin, it is unloaded.
void standin_module(uint32_t id, const char *cubin, uint32_t size) {
    CUpti_CallbackId event = cubin ? CUPTI_CBID_RESOURCE_MODULE_LOADED : CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING;
    CUpti_ModuleResourceData module = {.moduleId = id, .cubinSize = size, .pCubin = cubin};
    CUpti_ResourceData data = {.resourceDescriptor = &module};
    if (called_back[CUPTI_CB_DOMAIN_RESOURCE][event]) subscriber(NULL, CUPTI_CB_DOMAIN_RESOURCE, event, &data);
}

void standin_module_in_call(const char *cubin) {
    if (getenv("STANDIN_CUBIN_BYTES")) standin_module(1, cubin, atoi(getenv("STANDIN_CUBIN_BYTES")));
}
