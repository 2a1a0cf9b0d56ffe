/* {{ name }}: a model tuned by tvm_droplet, for Linux on {{ architecture }}{% if glibc %} with glibc {{ glibc }} or later{% endif %}.
 * Link with -l{{ name }}.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { {{ name | upper }}_INPUTS = {{ inputs | length }}, {{ name | upper }}_OUTPUTS = {{ outputs | length }} };

typedef struct {{ name }}_model {{ name }}_model;

/* A dense tensor in row-major order. Its dtype is NumPy's name, such as "float32".{% if dimensions %}

 * An axis that varies has the size -1, and the tensor's bytes are then 0: see {{ name }}_measure().{% endif %} */
typedef struct {
  const char *name, *dtype;
  int rank;
  const int64_t *shape;
  size_t bytes;
} {{ name }}_tensor;

/* Null beyond the last. */
const {{ name }}_tensor *{{ name }}_input(int index);
const {{ name }}_tensor *{{ name }}_output(int index);

{% if dimensions %}
/* A dimension that may differ from call to call. `sizes` has one entry for each, in this order. */
enum { {{ name | upper }}_DIMENSIONS = {{ dimensions | length }} };
typedef struct {
  const char *name;
  int64_t least, most, step;
} {{ name }}_range;
const {{ name }}_range *{{ name }}_dimension(int index);

/* The bytes of an input or output at these sizes, or -1 if one is outside its range. Unless
 * `shape` is null, it gets the tensor's. */
int64_t {{ name }}_measure(const {{ name }}_tensor *tensor, const int64_t *sizes, int64_t *shape);

{% endif %}
/* Each call gets `threads` threads. With 0, it gets those that the model was tuned for, or fewer
 * if TVM_NUM_THREADS says so. It never gets more than the process has cores. Null on failure. */
{{ name }}_model *{{ name }}_create(int threads);

/* Takes one buffer for each input and output. Those aligned to 64 bytes are not copied, and
 * a null output is not computed. Any threads may call it at once, and so may a forked child.
 * Returns 0; or 2 for a bad input, such as an index outside its table; or 1 for other failures. */
{% if dimensions %}
int {{ name }}_run_sized({{ name }}_model *model, const void *const *inputs, void *const *outputs,
                         const int64_t *sizes);
{% else %}
int {{ name }}_run({{ name }}_model *model, const void *const *inputs, void *const *outputs);
{% endif %}

{% if constants %}
/* A state holds what each call hands on to the next{% if constants.CONTEXT %}, for up to {{ constants.CONTEXT }} positions{% endif %}.
 * Any number of them share a model, but each takes one call at a time. Null on failure. */
typedef struct {{ name }}_state {{ name }}_state;
{{ name }}_state *{{ name }}_new_state(void);
{{ name }}_state *{{ name }}_copy_state(const {{ name }}_state *state);
void {{ name }}_reset_state({{ name }}_state *state);
void {{ name }}_destroy_state({{ name }}_state *state);

/* The positions in its caches, and a way to forget those from `length` on, which returns 0 or 2. */
int64_t {{ name }}_state_length(const {{ name }}_state *state);
int {{ name }}_truncate_state({{ name }}_state *state, int64_t length);

/* A call that goes on from the state. Leave null the inputs that it holds, and any mask and
 * positions that it is to supply. The length of the past among the `sizes` counts only if you give
 * caches. {% if constants.TAKES_CHUNKS %}The new positions may be more than their range has. {% endif %}With `last_only`, the outputs
 * have only the last of those. If it fails, as on a full state, the state stays as it was.
 * With a null state it is a call without one. `sizes` may be null if there are no ranges. */
int {{ name }}_step({{ name }}_model *model, {{ name }}_state *state, const void *const *inputs,
                    void *const *outputs, const int64_t *sizes, int last_only);

{% endif %}
/* The CPU whose code was picked for this machine. */
const char *{{ name }}_cpu(const {{ name }}_model *model);

/* Why the calling thread's latest call failed. */
const char *{{ name }}_last_error(void);

/* Ends its threads, and frees its memory. No call may be under way. */
void {{ name }}_destroy({{ name }}_model *model);

#ifdef __cplusplus
}
#endif
