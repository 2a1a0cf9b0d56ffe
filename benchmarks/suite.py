"""The kernels that the search is measured on."""

KERNELS = {
    "matmul": "matmul:m=1000,k=800,n=700",
    "dense": "dense:m=16,k=1024,n=1024",
    "batch_matmul": "batch_matmul:batch=12,m=128,k=128,n=64",
    "conv2d_nchw": "conv2d_relu:channels=128,size=28,filters=128",
    "conv2d_nhwc": "conv2d_nhwc:channels=512,size=7,filters=512",
    "depthwise": "depthwise:channels=84,size=83,window=5,stride=2",
    "softmax": "softmax:rows=1536,columns=128",
    "stencil": "stencil:size=1028,radius=2",
}

# Never run while the search is being changed: they show whether its defaults carry over.
HELD_OUT = {
    "prime_matmul": "matmul:m=383,k=641,n=257",
    "odd_conv": "conv2d_nhwc:channels=51,size=30,filters=90,stride=2",
    "layer_norm": "layer_norm:rows=512,columns=768",
    "blur": "blur:height=1084,width=1924,window=5",
}
