/* A stand-in for libnvidia-ml.so.1. Each nvmlInit reads the machine from the file that NVML_STAND_IN names.
 *
 * Its first line is what nvmlInit does. Each further line is a device, as `StandIn.install` writes it.
 * The signatures and the errors of each call are those that nvml.h gives.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CRASH = -2, HANG = -1, OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6 };

typedef struct {
    int parent, index, minor, mig, gpu_instance, compute_instance, handle_error, memory_error;
    unsigned long long memory;
    char uuid[96], name[96];
} Device;

static Device devices[64];
static int total, is_up;

static int act(int code) {
    if (code == CRASH) raise(SIGKILL);
    while (code == HANG) pause();
    return code;
}

static int find(int parent, unsigned index, int missing, Device **handle) {
    for (Device *each = devices; each < devices + total; each++)
        if (each->parent == parent && each->index == (int)index) return *handle = each, act(each->handle_error);
    return is_up ? missing : UNINITIALIZED;
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    int code = 999;
    if (fscanf(file, "%d", &code) != 1) return code;
    for (Device *d = devices; fscanf(file, "%d %d %d %d %d %d %d %d %llu %95s %95[^\n]", &d->parent, &d->index,
                                     &d->minor, &d->mig, &d->gpu_instance, &d->compute_instance, &d->handle_error,
                                     &d->memory_error, &d->memory, d->uuid, d->name) == 11; d++)
        total++;
    fclose(file);
    puts("WARNING: a library may print");
    fflush(stdout);
    is_up = code == OK;
    return act(code);
}

int nvmlShutdown(void) { return is_up = 0; }

const char *nvmlErrorString(int code) {
    switch (code) {
        case 4: return "Insufficient Permissions";
        case 9: return "Driver Not Loaded";
        case 15: return "GPU is lost";
        case 18: return "Driver/library version mismatch";
        default: return "Unknown Error";
    }
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 0;
    for (int i = 0; i < total; i++) *count += devices[i].parent < 0;
    return is_up ? OK : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **handle) { return find(-1, index, INVALID_ARGUMENT, handle); }
int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { return snprintf(text, size, "%s", d->uuid), OK; }
int nvmlDeviceGetName(Device *d, char *text, unsigned size) { return snprintf(text, size, "%s", d->name), OK; }
int nvmlDeviceGetMinorNumber(Device *d, unsigned *minor) { return *minor = d->minor, d->minor < 0 ? NOT_SUPPORTED : OK; }

int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long total_free_used[3]) {
    total_free_used[0] = d->memory;
    total_free_used[1] = total_free_used[2] = d->memory / 2;
    return d->mig == 1 ? NO_PERMISSION : act(d->memory_error);
}

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    *current = d->mig;
    *pending = !d->mig;
    return d->mig < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { return *count = d->mig == 1 ? 7 : 0, OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned i, Device **slice) { return find(d->index, i, NOT_FOUND, slice); }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *id) { return *id = d->gpu_instance, d->parent < 0 ? NOT_SUPPORTED : OK; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *id) { return *id = d->compute_instance, d->parent < 0 ? NOT_SUPPORTED : OK; }
