#include <string.h>

#include "{{ 'state' if constants else 'interface' }}.h"

const PUBLIC(tensor) tensors[] = {
{% for spec in inputs + outputs %}
  { {{- spec.name | literal }}, {{ spec.dtype | literal }}, {{ spec.shape | length }}, {{ spec.shape | fixed | sizes }}, {{ bytes_of(spec.shape, spec.dtype) if -1 not in spec.shape | fixed else 0 }}u},
{% endfor %}
};

{% if dimensions %}
const PUBLIC(range) ranges[] = {
{% for x in dimensions %}
  { {{- x.name | literal }}, {{ x.least }}, {{ x.most }}, {{ x.step }}},
{% endfor %}
};
{% endif %}

{% if constants %}
const Link links[] = {
{% for link in tables.links %}
  { {{- link | join(", ") -}} },
{% endfor %}
};
const int along[] = { {{- tables.along | join(", ") -}} };
const int item_bytes[] = { {%- for spec in inputs + outputs %}{{ bytes_of((), spec.dtype) }}, {% endfor %}};
const char is_position[] = { {{- tables.is_position | join(", ") -}} };
const char is_lasting[] = { {{- tables.is_lasting | join(", ") -}} };
{% endif %}

const char *disagreeing(char *const *inputs, const int64_t *sizes) {
{% for spec in inputs %}
{% if spec.holds %}
  if (inputs[{{ loop.index0 }}] && !*inputs[{{ loop.index0 }}] != !{{ places[spec.holds] }}) return tensors[{{ loop.index0 }}].name;
{% endif %}
{% endfor %}
  return 0;
}

size_t measure(int tensor, const int64_t *sizes, int64_t *shape) {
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

/* In a section of their own, behind all code, so that their size limits no jump. */
__asm__(".pushsection .lrodata, \"a\"\n"
        ".balign 4096\n"
        "stored_weights: .incbin \"weights.bin\"\n"
        ".globl tvm_droplet_metadata\n"
        "tvm_droplet_metadata: .incbin \"metadata.bin\"\n"
        ".popsection");
extern char stored_weights[] __attribute__((visibility("hidden")));

/* With this table, the graph's code is the same wherever the weights lie. */
__attribute__((visibility("hidden"))) char *const weights[] = {
{% for address in addresses %}
  {{ address }},
{% endfor %}
  0,
};
