/* Preloaded, it shows a process 64 CPUs, and the files in $CONTAINER in place of /proc/self/cgroup and mountinfo. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int sched_getaffinity(pid_t process, size_t size, cpu_set_t* allowed) {
  CPU_ZERO_S(size, allowed);
  for (int cpu = 0; cpu < 64; ++cpu) CPU_SET_S(cpu, size, allowed);
  return 0;
}

FILE* fopen64(const char* path, const char* mode) {
  char instead[4096];
  if (!strcmp(path, "/proc/self/cgroup") || !strcmp(path, "/proc/self/mountinfo")) {
    snprintf(instead, sizeof instead, "%s%s", getenv("CONTAINER"), strrchr(path, '/'));
    path = instead;
  }
  return ((FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, "fopen64"))(path, mode);
}
