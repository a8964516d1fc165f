/* Preloaded, this fails one sync for each byte of the file named by SYNC_FAILURES. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    const char *failures = getenv("SYNC_FAILURES");
    struct stat status;
    if (stat(failures, &status) == 0 && status.st_size > 0 && truncate(failures, status.st_size - 1) == 0) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) { return fsync(descriptor); }
