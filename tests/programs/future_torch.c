// The symbols that the agent looks for, in a PyTorch whose version it cannot know.
#include <stdint.h>
#include <stdio.h>

static int attached;

_Bool _ZN3c106detail21LogAPIUsageFakeReturnERKSs(const char **event);

uint64_t aoti_torch_abi_version(void) { return 9ull << 56 | 1ull << 48; }
const char *_ZNK2at14RecordFunction4nameEv(void *function) { return ""; }
uint64_t _ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE(void) { return attached = 1; }

void import_torch(void) {
    _ZN3c106detail21LogAPIUsageFakeReturnERKSs(&(const char *){"torch.python.import"});
    puts(attached ? "attached" : "not attached");
}
