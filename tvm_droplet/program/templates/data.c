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
