/* The cores in the affinity mask, cut down to the container's CPU limit. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

#ifndef CGROUPS
#define CGROUPS "/sys/fs/cgroup"
#endif

/* How many of the two numbers the file has. "max" is none. */
static int read_numbers(const char *root, const char *group, const char *name, long *a, long *b) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s%s/%s", root, group, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%ld %ld", a, b);
  fclose(file);
  return count;
}

static long within_limit(long cores, const char *group) {
  long quota, period, spare;
  int is_set = read_numbers(CGROUPS, group, "cpu.max", &quota, &period) == 2 ||
               (read_numbers(CGROUPS "/cpu", group, "cpu.cfs_quota_us", &quota, &spare) == 1 &&
                read_numbers(CGROUPS "/cpu", group, "cpu.cfs_period_us", &period, &spare) == 1);
  return is_set && quota > 0 && period > 0 && quota / period < cores ? quota / period : cores;
}

/* The main thread's, for a caller may be tied to one core, and the workers serve all callers. */
int read_mask(cpu_set_t *mask) { return !sched_getaffinity(getpid(), sizeof *mask, mask); }

int usable_cores(void) {
  cpu_set_t mask;
  int has_mask = read_mask(&mask);
  long cores = within_limit(has_mask ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN), "");
  FILE *membership = fopen("/proc/self/cgroup", "re");
  for (char line[PATH_MAX]; membership && fgets(line, sizeof line, membership);) {
    line[strcspn(line, "\n")] = 0;
    char *group = strchr(line, '/');
    for (char *slash; group && (slash = strrchr(group, '/')); *slash = 0)
      cores = within_limit(cores, group);
  }
  if (membership) fclose(membership);
  return cores > 1 ? cores : 1;
}
