/* It depends on little, so that the code that includes it is compiled once for many models. */
#include "public.h"
#include "runtime.h"

{% if for_tvm %}
#define FOR_TVM
{% endif %}
#define PUBLIC(word) {{ name }}_##word
enum { INPUTS = {{ inputs | length }}, OUTPUTS = {{ outputs | length }} };
#define DIMENSIONS {{ dimensions | length }}

#pragma GCC visibility push(hidden)
extern const PUBLIC(tensor) tensors[INPUTS + OUTPUTS];
{% if dimensions %}
extern const PUBLIC(range) ranges[DIMENSIONS];
{% endif %}

/* The name of an input that holds a dimension, and another value than its size; or null. */
const char *disagreeing(char *const *inputs, const int64_t *sizes);
/* A tensor's bytes, and its shape if there is a place for that. */
size_t measure(int tensor, const int64_t *sizes, int64_t *shape);
#pragma GCC visibility pop
