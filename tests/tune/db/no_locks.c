// For LD_PRELOAD: a lock on any file under $NO_LOCKS fails, as on NFS without its lock daemon.
// Each failure adds a byte to the file $NO_LOCKS_LOG.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GET_LOCK = 5, WAIT_FOR_LOCK = 7 };  // fcntl.h would rename or redeclare the functions below

static int refuses(int handle) {
  char link[64], path[4096] = "";
  const char* folder = getenv("NO_LOCKS");
  snprintf(link, sizeof link, "/proc/self/fd/%d", handle);
  if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, folder, strlen(folder))) return 0;
  FILE* log = fopen(getenv("NO_LOCKS_LOG"), "a");
  fputc('.', log);
  fclose(log);
  errno = ENOLCK;
  return 1;
}

int fcntl(int handle, int command, void* argument) {
  if (GET_LOCK <= command && command <= WAIT_FOR_LOCK && refuses(handle)) return -1;
  return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, "fcntl"))(handle, command, argument);
}

int fcntl64(int handle, int command, void* argument) { return fcntl(handle, command, argument); }

int flock(int handle, int operation) {
  return refuses(handle) ? -1 : ((int (*)(int, int))dlsym(RTLD_NEXT, "flock"))(handle, operation);
}
