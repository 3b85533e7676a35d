"""Writing a network as ONNX graphs and TensorRT engines. `network/backends.py` runs them."""
