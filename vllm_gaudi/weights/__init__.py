"""Takes quantized weights from a checkpoint's tensors to the form that a device keeps. No vLLM is imported here."""
