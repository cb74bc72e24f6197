"""The device side: /dev/kfd, its queues and their packets; and the route through HIP."""
