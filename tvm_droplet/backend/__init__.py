"""``torch.compile(module, backend="tvm_droplet")``. Like a session, it imports no TVM."""
