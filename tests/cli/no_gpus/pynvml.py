"""Bindings that list no card, so that tests may state GPUs on a machine that has NVIDIA's."""

NVMLError = OSError
nvmlInit = nvmlShutdown = nvmlDeviceGetCount = int
