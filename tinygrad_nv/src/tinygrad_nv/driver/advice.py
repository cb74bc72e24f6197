"""What the errors of both interfaces tell the user to do."""

FAULT = (
    "The GPU cannot be used again by this process, so restart it. To find the kernel, run with "
    "DEBUG=3; if it is not a custom kernel, please report it"
)
HANG = (
    "End this process to free the GPU, and run with DEBUG=3 to find the kernel. `nvidia-smi` shows "
    "whether another program has the GPU"
)
FORK = (
    "the NVIDIA driver was first used before this process was forked, and a child cannot use it; "
    "use multiprocessing's start method 'spawn'"
)
INSTALL_DRIVER = (
    "install NVIDIA's display driver, and check that `nvidia-smi` lists the GPU (a container needs "
    "`--gpus all`)"
)
