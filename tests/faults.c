// Preloaded, this makes the file system misbehave under $STOKER_CACHE_DIR, as $FAULT says:
//   read-only   nothing can be made or changed
//   full        no byte can be written
//   idle-locks  locks succeed and do nothing
//   no-locks    locks are refused
//   kill        the process is killed at change number $FAULT_AT, and a write then stops halfway
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int strikes(const char *fault, const char *path) {
    const char *chosen = getenv("FAULT"), *cache = getenv("STOKER_CACHE_DIR");
    return chosen && cache && !strcmp(chosen, fault) && !strncmp(path, cache, strlen(cache));
}

static const char *path_of(int descriptor) {
    static __thread char path[PATH_MAX];
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = getenv("FAULT") ? readlink(link, path, sizeof path - 1) : 0;
    path[length < 0 ? 0 : length] = 0;
    return path;
}

static int fail(int cause) {
    errno = cause;
    return -1;
}

static int is_last_moment(const char *path) {
    static _Atomic int changes;
    return strikes("kill", path) && ++changes == atoi(getenv("FAULT_AT"));
}

static int refuses_change(const char *path) {
    if (is_last_moment(path)) kill(getpid(), SIGKILL);
    return strikes("read-only", path);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return flags & (O_WRONLY | O_RDWR) && refuses_change(path) ? fail(EROFS) : REAL(open64)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode) {
    return access(path, F_OK) && strikes("read-only", path) ? fail(EROFS) : REAL(mkdir)(path, mode);
}

int rename(const char *from, const char *to) { return refuses_change(to) ? fail(EROFS) : REAL(rename)(from, to); }

int unlink(const char *path) { return refuses_change(path) ? fail(EROFS) : REAL(unlink)(path); }

int futimens(int descriptor, const struct timespec times[2]) {
    return refuses_change(path_of(descriptor)) ? fail(EROFS) : REAL(futimens)(descriptor, times);
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
    const char *path = path_of(descriptor);
    if (is_last_moment(path)) {
        REAL(write)(descriptor, bytes, count / 2);
        kill(getpid(), SIGKILL);
    }
    return strikes("full", path) ? fail(ENOSPC) : REAL(write)(descriptor, bytes, count);
}

int flock(int descriptor, int operation) {
    const char *path = path_of(descriptor);
    return strikes("idle-locks", path) ? 0 : strikes("no-locks", path) ? fail(ENOLCK) : REAL(flock)(descriptor, operation);
}
