// Every form of range and mark that NVTX has.
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>

static nvtxEventAttributes_t with(nvtxMessageType_t type, const void *message) {
    nvtxEventAttributes_t attributes = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    attributes.messageType = type;
    attributes.message.ascii = message;
    return attributes;
}

#define ASCII(text) &(nvtxEventAttributes_t[]){with(NVTX_MESSAGE_TYPE_ASCII, text)}[0]
#define WIDE(text) &(nvtxEventAttributes_t[]){with(NVTX_MESSAGE_TYPE_UNICODE, text)}[0]
#define REGISTERED(handle) &(nvtxEventAttributes_t[]){with(NVTX_MESSAGE_TYPE_REGISTERED, handle)}[0]

static void *end_elsewhere(void *range) {
    nvtxRangeEnd(*(nvtxRangeId_t *)range);
    nvtxRangePushA("never popped");
    return NULL;
}

int main(void) {
    nvtxDomainHandle_t io = nvtxDomainCreateA("io"), wide = nvtxDomainCreateW(L"wíde");
    nvtxStringHandle_t registered = nvtxDomainRegisterStringA(io, "registered");

    nvtxMarkA("mark a");
    nvtxMarkW(L"mark w 🚀");
    nvtxMarkEx(ASCII("mark ex"));
    nvtxMarkA(NULL);
    nvtxDomainMarkEx(wide, REGISTERED(nvtxDomainRegisterStringW(wide, L"registered w")));

    printf("%d\n", nvtxRangePushA("outer"));
    nvtxRangePushW(L"middle");
    nvtxRangePushEx(WIDE(L"inner"));
    // Each domain has its own stack, and creating one again gives the same.
    nvtxDomainRangePushEx(io, REGISTERED(registered));
    nvtxRangePop();
    nvtxRangePop();
    printf("%d\n", nvtxDomainRangePop(NULL));
    nvtxDomainRangePop(nvtxDomainCreateA("io"));
    nvtxRangePop();

    nvtxRangeId_t first = nvtxRangeStartA("start a"), second = nvtxRangeStartW(L"start w");
    nvtxRangeEnd(first);
    nvtxRangeId_t moved = nvtxRangeStartEx(ASCII("ended elsewhere"));
    nvtxRangeEnd(first);
    nvtxRangeEnd(12345);
    nvtxRangeEnd(second);
    nvtxDomainRangeEnd(io, nvtxDomainRangeStartEx(io, ASCII("start in io")));
    nvtxDomainDestroy(io);

    pthread_t thread;
    pthread_create(&thread, NULL, end_elsewhere, &moved);
    return pthread_join(thread, NULL);
}
