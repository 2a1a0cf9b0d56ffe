/* It depends on little, so that the code that includes it is compiled once for many models. */
#include "public.h"
#include "runtime.h"

{% if for_tvm %}
#define FOR_TVM
{% endif %}
#define PUBLIC(word) {{ name }}_##word
enum { INPUTS = {{ inputs | length }}, OUTPUTS = {{ outputs | length }}, TENSORS = INPUTS + OUTPUTS };
#define DIMENSIONS {{ dimensions | length }}

enum { ROOM = DIMENSIONS, SKIPPED, SIZES }; /* the sizes after those of the dimensions */
{% for word, number in constants.items() %}
enum { {{ word }} = {{ number }} };
{% endfor %}

/* All that one run of the graph takes. An output that is not wanted is null. */
typedef struct {
  char *given[TENSORS];
  char is_held[TENSORS]; /* by a state, whose memory is used as it is */
  size_t bytes[TENSORS];
  int64_t sizes[SIZES];
} Request;

#pragma GCC visibility push(hidden)
int check_sizes(const int64_t *sizes);
int describe(Request *request, const void *const *inputs, void *const *outputs, const int64_t *sizes);
int serve(PUBLIC(model) *model, const Request *request);

extern const PUBLIC(tensor) tensors[INPUTS + OUTPUTS];
{% if dimensions %}
extern const PUBLIC(range) ranges[DIMENSIONS];
{% endif %}

/* The name of an input that holds a dimension, and another value than its size; or null. */
const char *disagreeing(char *const *inputs, const int64_t *sizes);
/* A tensor's bytes, and its shape if there is a place for that. */
size_t measure(int tensor, const int64_t *sizes, int64_t *shape);
#pragma GCC visibility pop
