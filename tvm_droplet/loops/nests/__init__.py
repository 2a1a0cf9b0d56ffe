"""Plans for any loop nest, from what its statements read and write.

`statements` takes a kernel apart, `dependences` finds what must stay in order, and `stages` cuts
it into perfect nests. Each of those gets an `Arrangement`, from which `writing` makes its loops.
"""
