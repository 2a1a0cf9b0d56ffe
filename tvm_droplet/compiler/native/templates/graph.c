#include <string.h>

#include "runtime.h"

/* In a section of their own, behind all code, so that their size limits no jump. */
__asm__(".pushsection .lrodata, \"a\"\n"
        ".balign 4096\n"
        "stored_weights: .incbin \"weights.bin\"\n"
        ".globl tvm_droplet_metadata\n"
        "tvm_droplet_metadata: .incbin \"metadata.bin\"\n"
        ".popsection");
extern char stored_weights[] __attribute__((visibility("hidden")));
static char *volatile weights = stored_weights;

{% for (shape, dtype), number in types.items() %}
static const DLTensor type_{{ number }} = {0, {kDLCPU, 0}, {{ shape | length }}, {{ dtype | dlpack }}, {{ shape | sizes }}};
{% endfor %}
{% for symbol in kernels %}
int {{ symbol }}(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);
{% endfor %}
{% for symbol, statements in routines.items() %}

static int {{ symbol }}(char *const *io, char *arena) {
{% for statement in statements %}
  {{ statement }}
{% endfor %}
  return 0;
}
{% endfor %}

const int tuned_threads = {{ threads }};
const Variant variants[] = {
{% for variant, symbol, kernels in entries %}
  { {{- variant.cpu | literal }}, (const char *const[]){ {%- for feature in variant.features %}{{ feature | literal }}, {% endfor %}0}, {{ symbol }}, {{ variant.program.main.arena_bytes }}u, {{ kernels | literal }}},
{% endfor %}
  {0},
};
