/* Which instruction sets this CPU lacks, of those that compiled arithmetic may use. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* The CPU has it if this bit of one of its words is set. The system must also save the registers
 * in `state` when it switches threads. */
typedef struct {
  const char *name;
  int word, bit;
  uint64_t state;
} Feature;

#if defined(__x86_64__)
#include <cpuid.h>

enum { SAVED_STATE, LEAF1_C, LEAF7_B, LEAF7_C, LEAF7_D, LEAF71_A, LEAF71_D, EXTENDED_C,
       AVX10_VERSIONS, WORDS };
enum { AVX = 3 << 1, AVX512 = AVX | 7 << 5, APX = 1 << 19 }; /* as bits of XCR0 */
static const Feature known[] = {
    {"sse3", LEAF1_C, 0},                     {"ssse3", LEAF1_C, 9},
    {"cx16", LEAF1_C, 13},                    {"sse4.1", LEAF1_C, 19},
    {"sse4.2", LEAF1_C, 20},                  {"crc32", LEAF1_C, 20},
    {"movbe", LEAF1_C, 22},                   {"popcnt", LEAF1_C, 23},
    {"bmi", LEAF7_B, 3},                      {"bmi2", LEAF7_B, 8},
    {"adx", LEAF7_B, 19},                     {"gfni", LEAF7_C, 8},
    {"movrs", LEAF71_A, 31},                  {"sahf", EXTENDED_C, 0},
    {"lzcnt", EXTENDED_C, 5},                 {"sse4a", EXTENDED_C, 6},
    {"tbm", EXTENDED_C, 21},

    {"fma", LEAF1_C, 12, AVX},                {"avx", LEAF1_C, 28, AVX},
    {"f16c", LEAF1_C, 29, AVX},               {"avx2", LEAF7_B, 5, AVX},
    {"avxvnni", LEAF71_A, 4, AVX},            {"avxifma", LEAF71_A, 23, AVX},
    {"avxvnniint8", LEAF71_D, 4, AVX},        {"avxneconvert", LEAF71_D, 5, AVX},
    {"avxvnniint16", LEAF71_D, 10, AVX},      {"xop", EXTENDED_C, 11, AVX},
    {"fma4", EXTENDED_C, 16, AVX},

    {"avx512f", LEAF7_B, 16, AVX512},         {"evex512", LEAF7_B, 16, AVX512},
    {"avx512dq", LEAF7_B, 17, AVX512},        {"avx512ifma", LEAF7_B, 21, AVX512},
    {"avx512cd", LEAF7_B, 28, AVX512},        {"avx512bw", LEAF7_B, 30, AVX512},
    {"avx512vl", LEAF7_B, 31, AVX512},        {"avx512vbmi", LEAF7_C, 1, AVX512},
    {"avx512vbmi2", LEAF7_C, 6, AVX512},      {"avx512vnni", LEAF7_C, 11, AVX512},
    {"avx512bitalg", LEAF7_C, 12, AVX512},    {"avx512vpopcntdq", LEAF7_C, 14, AVX512},
    {"avx512fp16", LEAF7_D, 23, AVX512},      {"avx512bf16", LEAF71_A, 5, AVX512},
    {"avx10.1", AVX10_VERSIONS, 1, AVX512},   {"avx10.2", AVX10_VERSIONS, 2, AVX512},

    {"egpr", LEAF71_D, 21, APX},              {"push2pop2", LEAF71_D, 21, APX},
    {"ppx", LEAF71_D, 21, APX},               {"ndd", LEAF71_D, 21, APX},
    {"ccmp", LEAF71_D, 21, APX},              {"nf", LEAF71_D, 21, APX},
    {"cf", LEAF71_D, 21, APX},                {"zu", LEAF71_D, 21, APX},
    {NULL}};

static void read_words(uint64_t *words) {
  unsigned a, b, c, d, has_saved_state = 1u << 27, has_avx10 = 1u << 19;
  if (__get_cpuid(1, &a, &b, &c, &d)) words[LEAF1_C] = c;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) words[EXTENDED_C] = c;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    words[LEAF7_B] = b, words[LEAF7_C] = c, words[LEAF7_D] = d;
    if (a && __get_cpuid_count(7, 1, &a, &b, &c, &d)) words[LEAF71_A] = a, words[LEAF71_D] = d;
  }
  /* The low byte is its version, which includes the earlier ones. */
  if (words[LEAF71_D] & has_avx10 && __get_cpuid_count(0x24, 0, &a, &b, &c, &d))
    for (unsigned version = 1; version <= (b & 0xff) && version < 32; version++)
      words[AVX10_VERSIONS] |= 1u << version;
  if (words[LEAF1_C] & has_saved_state) {
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    words[SAVED_STATE] = a;
  }
}

static int sve_bits(void) { return 0; }

#elif defined(__aarch64__)
#include <sys/auxv.h>
#include <sys/prctl.h>

/* Linux sets a bit only if it also saves the registers, so no feature has a state. */
enum { SAVED_STATE, FIRST, SECOND, WORDS };
static const Feature known[] = {
    {"lse", FIRST, 8},          {"fullfp16", FIRST, 10},    {"rdm", FIRST, 12},
    {"jsconv", FIRST, 13},      {"complxnum", FIRST, 14},   {"rcpc", FIRST, 15},
    {"sha3", FIRST, 17},        {"dotprod", FIRST, 20},     {"sve", FIRST, 22},
    {"fp16fml", FIRST, 23},     {"lse2", FIRST, 25},        {"rcpc-immo", FIRST, 26},
    {"flagm", FIRST, 27},       {"sve2", SECOND, 1},        {"sve-sha3", SECOND, 5},
    {"altnzcv", SECOND, 7},     {"fptoint", SECOND, 8},     {"f32mm", SECOND, 10},
    {"f64mm", SECOND, 11},      {"i8mm", SECOND, 13},       {"bf16", SECOND, 14},
    {"sme", SECOND, 23},        {"sme-i16i64", SECOND, 24}, {"sme-f64f64", SECOND, 25},
    {"cssc", SECOND, 34},       {"sve2p1", SECOND, 36},     {"sme2", SECOND, 37},
    {"sme2p1", SECOND, 38},     {"sme-b16b16", SECOND, 41}, {"sme-f16f16", SECOND, 42},
    {"mops", SECOND, 43},       {"hbc", SECOND, 44},        {"sve-b16b16", SECOND, 45},
    {"rcpc3", SECOND, 46},      {"lse128", SECOND, 47},     {"lut", SECOND, 49},
    {"faminmax", SECOND, 50},   {NULL}};

static void read_words(uint64_t *words) {
  words[FIRST] = getauxval(AT_HWCAP), words[SECOND] = getauxval(AT_HWCAP2);
}

static int sve_bits(void) {
  int setting = prctl(PR_SVE_GET_VL, 0, 0, 0, 0);
  return setting < 0 ? 0 : 8 * (setting & PR_SVE_VL_LEN_MASK);
}
#endif

/* One that is not known counts as missing. Those that need no check are never asked for. */
static int has_feature(const uint64_t *words, const char *name) {
  int bits = strncmp(name, "sve-", 4) ? 0 : atoi(name + 4);
  if (bits) return bits <= sve_bits();
  for (const Feature *feature = known; feature->name; feature++) {
    if (strcmp(feature->name, name)) continue;
    int is_saved = (words[SAVED_STATE] & feature->state) == feature->state;
    return is_saved && (words[feature->word] >> feature->bit & 1);
  }
  return 0;
}

const char *missing_feature(const char *const *features) {
  uint64_t words[WORDS] = {0};
  read_words(words);
  for (; *features; features++)
    if (!has_feature(words, *features)) return *features;
  return NULL;
}
