// A plugin that only this program's $ORIGIN can find. Its constructor makes the first event, while
// the loader's lock is held.
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

#ifdef PLUGIN
__attribute__((constructor)) static void loaded(void) { nvtxMarkA("in a constructor"); }
__attribute__((destructor)) static void unloaded(void) { nvtxMarkA("in a destructor"); }
#else
int main(void) {
    puts(dlerror() ? "a stale error" : dlopen("plugin.so", RTLD_NOW) ? "loaded" : dlerror());
    return 0;
}
#endif
