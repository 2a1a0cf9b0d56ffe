#include "public.h"
#include "runtime.h"

{% if for_tvm %}
#define FOR_TVM
{% endif %}
#define PUBLIC(word) {{ name }}_##word
enum { INPUTS = {{ inputs | length }}, OUTPUTS = {{ outputs | length }} };

static const PUBLIC(tensor) tensors[] = {
{% for spec in inputs + outputs %}
  { {{- spec.name | literal }}, {{ spec.dtype | literal }}, {{ spec.shape | length }}, {{ spec.shape | sizes }}, {{ bytes_of(spec.shape, spec.dtype) }}u},
{% endfor %}
};
