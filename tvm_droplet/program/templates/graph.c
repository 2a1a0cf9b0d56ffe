#include <string.h>

#include "runtime.h"

extern char *const weights[] __attribute__((visibility("hidden")));

{% for symbol in kernels %}
int {{ symbol }}(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);
{% endfor %}
{% for symbol, (types, statements, slots, fixed_bytes, needs) in routines.items() %}
/* Where each slot of the arena begins, and where the last ends. */
static size_t lay_out_{{ symbol }}(const int64_t *sizes, size_t *slots) {
  slots[0] = {{ fixed_bytes }}u;
{% for size in slots %}
  slots[{{ loop.index }}] = slots[{{ loop.index0 }}] + aligned({{ size }});
{% endfor %}
  return slots[{{ slots | length }}];
}

static size_t bytes_of_{{ symbol }}(const int64_t *sizes) {
  return lay_out_{{ symbol }}(sizes, (size_t[{{ slots | length + 1 }}]){0});
}

static int {{ symbol }}(char *const *io, const char *wanted, char *arena, const int64_t *sizes) {
  size_t slots[{{ slots | length + 1 }}];
  lay_out_{{ symbol }}(sizes, slots);
{% for (shape, dtype), number in types.items() %}
  {{ "static " if shape | reject("integer") | list == [] }}int64_t shape_{{ number }}[] = { {{- shape | join(", ") or 1 -}} };
  {{ "static " if shape | reject("integer") | list == [] }}const DLTensor type_{{ number }} = {0, {kDLCPU, 0}, {{ shape | length }}, {{ dtype | dlpack }}, shape_{{ number }}};
{% endfor %}
{% for outputs, number in needs.items() %}
  const int needs_{{ number }} = is_needed(wanted, "{{ outputs }}", {{ outputs | length }});
{% endfor %}
{% for statement in statements %}
  {{ statement }}
{% endfor %}
  return 0;
}
{% endfor %}

const int tuned_threads = {{ threads }};
const Variant variants[] = {
{% for variant, symbol, kernels in entries %}
  { {{- variant.cpu | literal }}, (const char *const[]){ {%- for feature in variant.features %}{{ feature | literal }}, {% endfor %}0}, {{ symbol }}, bytes_of_{{ symbol }}, {{ kernels | literal }}},
{% endfor %}
  {0},
};
