"""Image processing on tensors and affines. Work runs on the device that the input is on."""
