#include "public.h"
#include "runtime.h"

{% if for_tvm %}
#define FOR_TVM
{% endif %}
#define PUBLIC(word) {{ name }}_##word
enum { INPUTS = {{ inputs | length }}, OUTPUTS = {{ outputs | length }} };

static const PUBLIC(tensor) tensors[] = {
{% for spec in inputs + outputs %}
  { {{- spec.name | literal }}, {{ spec.dtype | literal }}, {{ spec.shape | length }}, {{ spec.shape | fixed | sizes }}, {{ bytes_of(spec.shape, spec.dtype) if -1 not in spec.shape | fixed else 0 }}u},
{% endfor %}
};

#define DIMENSIONS {{ dimensions | length }}
{% if dimensions %}
static const PUBLIC(range) ranges[] = {
{% for x in dimensions %}
  { {{- x.name | literal }}, {{ x.least }}, {{ x.most }}, {{ x.step }}},
{% endfor %}
};
{% endif %}

/* A tensor's bytes, and its shape if there is a place for that. */
static size_t measure(int tensor, const int64_t *sizes, int64_t *shape) {
  switch (tensor) {
{% for spec in inputs + outputs %}
    case {{ loop.index0 }}: {
{% set extents = spec.shape | map("in_c", places) | list %}
      const int64_t *own = {{ extents | sizes }};
      if (shape) memcpy(shape, own, {{ extents | length }} * sizeof *own);
      return (size_t){{ bytes_of((), spec.dtype) }}{% for _ in extents %} * own[{{ loop.index0 }}]{% endfor %};
    }
{% endfor %}
  }
  return 0;
}
