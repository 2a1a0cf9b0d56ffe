/* The cores that this process may use, cut down to the container's CPU limit. */
#include <dirent.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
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

/* Linux has a mask for each thread, and none for the process. So this joins them all. */
static int read_threads_masks(cpu_set_t *mask) {
  if (sched_getaffinity(0, sizeof *mask, mask)) return 0;
  DIR *threads = opendir("/proc/self/task");
  for (struct dirent *entry; threads && (entry = readdir(threads));) {
    cpu_set_t other;
    int thread = atoi(entry->d_name);
    if (thread && !sched_getaffinity(thread, sizeof other, &other)) CPU_OR(mask, mask, &other);
  }
  if (threads) closedir(threads);
  return 1;
}

/* What taskset allowed, before the program could pin a thread. A forked child has none, for the
 * mask that it gets or sets is its share of the machine. */
static cpu_set_t mask_at_load;
static void forget_the_parent(void) { CPU_ZERO(&mask_at_load); }
__attribute__((constructor)) static void note_mask(void) {
  read_threads_masks(&mask_at_load);
  pthread_atfork(0, 0, forget_the_parent);
}

/* A program that pins its threads to one core has not taken the others from the workers. */
int read_mask(cpu_set_t *mask) {
  if (!read_threads_masks(mask)) return 0;
  cpu_set_t pinned = *mask;
  if (CPU_COUNT(&pinned) > 1 || CPU_COUNT(&mask_at_load) < 2) return 1;
  /* Linux grants only those that the control group still has. */
  if (!sched_setaffinity(0, sizeof mask_at_load, &mask_at_load)) {
    sched_getaffinity(0, sizeof *mask, mask);
    sched_setaffinity(0, sizeof pinned, &pinned);
  }
  return 1;
}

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
