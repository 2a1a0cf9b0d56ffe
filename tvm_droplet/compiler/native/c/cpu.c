/* Which instruction sets this CPU lacks, of those that compiled arithmetic may use. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

typedef struct {
  const char *name;
  int word, bit;
} Feature;

#if defined(__x86_64__)
#include <cpuid.h>

enum { LEAF1_C, LEAF7_B, LEAF7_C, LEAF7_D, LEAF71_A, LEAF71_D, EXTENDED_C, SAVED_STATE, WORDS };
/* A name stands twice where the system must also save the registers that it uses. */
static const Feature known[] = {
    {"sse3", LEAF1_C, 0},         {"ssse3", LEAF1_C, 9},         {"fma", LEAF1_C, 12},
    {"cx16", LEAF1_C, 13},        {"sse4.1", LEAF1_C, 19},       {"sse4.2", LEAF1_C, 20},
    {"movbe", LEAF1_C, 22},       {"popcnt", LEAF1_C, 23},       {"avx", LEAF1_C, 28},
    {"avx", SAVED_STATE, 2},      {"f16c", LEAF1_C, 29},         {"bmi", LEAF7_B, 3},
    {"avx2", LEAF7_B, 5},         {"bmi2", LEAF7_B, 8},          {"avx512f", LEAF7_B, 16},
    {"avx512f", SAVED_STATE, 7},  {"avx512dq", LEAF7_B, 17},     {"adx", LEAF7_B, 19},
    {"avx512ifma", LEAF7_B, 21},  {"avx512cd", LEAF7_B, 28},     {"avx512bw", LEAF7_B, 30},
    {"avx512vl", LEAF7_B, 31},    {"avx512vbmi", LEAF7_C, 1},    {"avx512vbmi2", LEAF7_C, 6},
    {"gfni", LEAF7_C, 8},         {"avx512vnni", LEAF7_C, 11},   {"avx512bitalg", LEAF7_C, 12},
    {"avx512fp16", LEAF7_D, 23},  {"avxvnni", LEAF71_A, 4},      {"avx512vpopcntdq", LEAF7_C, 14},
    {"avx512bf16", LEAF71_A, 5},  {"avxifma", LEAF71_A, 23},     {"avxvnniint8", LEAF71_D, 4},
    {"egpr", LEAF71_D, 21},       {"avxneconvert", LEAF71_D, 5}, {"avxvnniint16", LEAF71_D, 10},
    {"sahf", EXTENDED_C, 0},      {"lzcnt", EXTENDED_C, 5},      {"sse4a", EXTENDED_C, 6},
    {"xop", EXTENDED_C, 11},      {"fma4", EXTENDED_C, 16},      {"tbm", EXTENDED_C, 21},
    {NULL}};

static void read_words(uint64_t *words) {
  unsigned a, b, c, d, has_saved_state = 1u << 27;
  if (__get_cpuid(1, &a, &b, &c, &d)) words[LEAF1_C] = c;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) words[EXTENDED_C] = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    words[LEAF7_B] = b, words[LEAF7_C] = c, words[LEAF7_D] = d;
    if (a && __get_cpuid_count(7, 1, &a, &b, &c, &d)) words[LEAF71_A] = a, words[LEAF71_D] = d;
  }
  if (words[LEAF1_C] & has_saved_state) {
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    words[SAVED_STATE] = a;
  }
}

static int sve_bits(void) { return 0; }

#elif defined(__aarch64__)
#include <sys/auxv.h>
#include <sys/prctl.h>

enum { FIRST, SECOND, WORDS };
static const Feature known[] = {
    {"lse", FIRST, 8},      {"fullfp16", FIRST, 10}, {"rdm", FIRST, 12},     {"complxnum", FIRST, 14},
    {"rcpc", FIRST, 15},    {"sha3", FIRST, 17},     {"dotprod", FIRST, 20}, {"sve", FIRST, 22},
    {"fp16fml", FIRST, 23}, {"sve2", SECOND, 1},     {"fptoint", SECOND, 8}, {"i8mm", SECOND, 13},
    {"bf16", SECOND, 14},   {"sme", SECOND, 23},     {"sme2", SECOND, 37},   {NULL}};

static void read_words(uint64_t *words) {
  words[FIRST] = getauxval(AT_HWCAP), words[SECOND] = getauxval(AT_HWCAP2);
}

static int sve_bits(void) {
  int setting = prctl(PR_SVE_GET_VL, 0, 0, 0, 0);
  return setting < 0 ? 0 : 8 * (setting & PR_SVE_VL_LEN_MASK);
}
#endif

const char *missing_feature(const char *const *features) {
  uint64_t words[WORDS] = {0};
  read_words(words);
  for (const char *name; (name = *features); features++) {
    int bits = strncmp(name, "sve-", 4) ? 0 : atoi(name + 4);
    if (bits && bits > sve_bits()) return name;
    for (const Feature *feature = known; feature->name; feature++)
      if (!strcmp(feature->name, name) && !(words[feature->word] >> feature->bit & 1)) return name;
  }
  return NULL;
}
